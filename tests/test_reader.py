"""A model against a reader's yes or no, on synthetic predictions."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import omits

from fas_monai import InputError, compare_predictions
from fas_monai.stats.paired import paired_proportions

OPTIONS = {"score": "score", "label": "label", "threshold": 0.4, "reader": "grader", "replicates": 20}


def pairs(both, second_alone, first_alone, neither):
    counts = both, second_alone, first_alone, neither
    return np.repeat([True, False, True, False], counts), np.repeat([True, True, False, False], counts)


def test_the_interval_and_the_test_have_their_published_values():
    """Cavo's trial in Fagerland, Lydersen and Laake, as their R package contingencytables gives it."""
    found = paired_proportions(*pairs(59, 6, 16, 80), np.arange(161))
    assert (found.value, found.low, found.high) == pytest.approx((-0.0621, -0.1240, -0.0054), abs=5e-5)
    assert found.p == pytest.approx(0.033006, abs=1e-6)


@pytest.mark.parametrize("counts", [(59, 6, 16, 80), (40, 0, 0, 0), (0, 5, 0, 0), (3, 0, 4, 0)])
def test_copies_of_a_patients_image_add_no_certainty_and_swapping_mirrors(counts):
    a, b = pairs(*counts)
    patient = np.arange(len(a))
    once, thrice = paired_proportions(a, b, patient), paired_proportions(*(x.repeat(3) for x in (b, a, patient)))
    assert (-thrice.high, -thrice.low, thrice.p) == pytest.approx((once.low, once.high, once.p))


@pytest.mark.parametrize(("patients", "images", "gains"), [(100, [1], 0.05), (30, [4], 0), (60, [1, 1, 2, 8], 0.03)])
def test_false_claims_at_the_margin_keep_to_their_level(patients, images, gains):
    """Most of a patient's images share one outcome. The limit is 2.5%, plus two standard errors of the simulation."""
    rng, patient, claims = np.random.default_rng(0), np.arange(patients).repeat(np.resize(images, patients)), 0
    for _ in range(1000):
        shares = rng.random(patients) < 0.8
        draw = np.where(shares[patient], rng.random(patients)[patient], rng.random(len(patient)))
        claims += paired_proportions(draw > gains, draw < 1 - gains - 0.05, patient).low > -0.05
    assert claims <= 35


@pytest.fixture
def read(predictions):
    """The reader agrees with the model, except on every 25th image."""
    says_yes = (predictions.score >= 0.4) ^ (predictions.index % 25 == 0)
    return predictions.assign(grader=np.where(says_yes, "Yes", "no"))


def overall(comparison):
    return comparison.differences.query("attribute == ''").set_index("metric")


@pytest.mark.parametrize(
    "typed",
    [
        "both --score score --threshold 0.4 --reader grader",
        "both --score score --threshold 0.4 --score_b grader",
        "both --score grader --score_b score --threshold 0.4",
        "both both --score score --threshold 0.4 --decision_b grader",
        "both --decision said --reader grader",
        "model answers --id id --score score --threshold 0.4 --reader grader",
        "answers model --id id --score score --threshold 0.4 --reader grader",
        "model answers --id id --score score --threshold 0.4 --decision_b grader",
        "answers model --id id --decision grader --score_b score --threshold_b 0.4",
        "model answers --id id --decision said --decision_b grader",
        "model as_scores --id id --score score --threshold 0.4",
        "as_scores model --id id --score score --threshold 0.4",
        "scores sheet --id id --score score --threshold 0.4 --reader grader",
    ],
)
def test_every_way_to_name_a_reader_gives_the_model_minus_the_reader(typed, read):
    read["said"] = np.where(read.score >= 0.4, "yes", "no")
    shuffled = read.sample(frac=1, random_state=0)
    tables = {
        "both": read,
        "model": read.drop(columns="grader"),
        "answers": shuffled[["id", "grader"]],
        "as_scores": shuffled[["id"]].assign(score=(shuffled.grader == "Yes") * 1),
        "scores": read[["id", "score"]],
        "sheet": shuffled.drop(columns="score"),
    }
    names, *flags = (part.split() for part in typed.split(" --"))
    result = compare_predictions(*map(tables.get, names), label="label", groups="sex", replicates=20, **dict(flags))
    assert set(result.differences.metric) == {"sensitivity", "specificity"}
    for metric, label in (("sensitivity", 1), ("specificity", 0)):
        rows, found = read[read.label == label], overall(result).loc[metric]
        reader, model = (((rows[name].str.lower() == "yes") == label).to_numpy() for name in ("grader", "said"))
        assert (found.model, found.reader) == pytest.approx((model.mean(), reader.mean()))
        expected = paired_proportions(reader, model, rows.patient.to_numpy())
        assert (found.difference, found.ci_low) == pytest.approx((model.mean() - reader.mean(), expected.low))


def test_non_inferiority_needs_a_margin_and_both_lower_limits_above_it(read):
    def lead(**options):
        return compare_predictions(read, **OPTIONS | options).verdict[0]

    without = compare_predictions(read, **OPTIONS)
    assert omits(without.verdict[0], "inferior") and "non-inferiority was not tested" in without.verdict[-1]
    assert "If it was chosen on these patients" in str(without)
    read["grader"] = np.where((read.score >= 0.4) | (read.label == 1) & (read.index % 9 == 0), 1, 0)
    nearer, further = sorted(-overall(compare_predictions(read, **OPTIONS)).ci_low)
    assert "is non-inferior to the reader 'grader'" in lead(margin=further + 0.001)
    assert nearer < further - 0.001 and "is not shown to be non-inferior" in lead(margin=further - 0.001)
    assert "is inferior to the reader 'grader' for the finding, at a 5-point margin" in lead(margin=0.05, threshold=0.8)


def test_an_ungradable_answer_refers_and_a_missing_one_is_left_out(read):
    healthy = read.index[(read.label == 0) & (read.grader == "no")]
    read.loc[healthy[:30], "grader"], read.loc[healthy[30:40], "grader"] = "ungradable", None
    result = compare_predictions(read, read[["id", "grader"]].drop(healthy[40:45]), id="id", **OPTIONS)
    assert overall(result).reader["specificity"] == pytest.approx((len(healthy) - 45) / ((read.label == 0).sum() - 15))
    assert "no answer for 15 of the model's 1,200 rows" in str(result)


@pytest.mark.parametrize("sheet", [None, ["id", "grader"], ["id", "grader", "eye"]])
def test_a_patient_with_an_unanswered_eye_is_left_out_and_is_no_retake(read, sheet):
    skipped = read.index % 10 == 0
    whole = read[~read.patient.isin(read.patient[skipped])]
    if sheet:
        tables = read.drop(columns=sheet[1:]), read.loc[~skipped, sheet]
    else:
        tables = (read.assign(grader=read.grader.mask(skipped)),)
    result = compare_predictions(*tables, id="id", unit="patient", **OPTIONS)
    patients = whole.assign(yes=whole.grader == "Yes").groupby("patient")[["label", "yes"]].max()
    referred = patients.groupby("label").yes.mean()
    assert overall(result).reader.tolist() == pytest.approx([referred[1], 1 - referred[0]])
    assert "with 120 more rows of the same patients" in str(result)


def test_refer_and_no_refer_are_answers_and_referrals_alone_are_refused(read):
    words = read.assign(grader=np.where(read.grader == "Yes", ["Refer", "referable"] * 600, "No refer"))
    assert overall(compare_predictions(words, **OPTIONS)).equals(overall(compare_predictions(read, **OPTIONS)))
    with pytest.raises(InputError, match="never says no"):
        compare_predictions(read.replace({"grader": {"no": None}}), **OPTIONS)


def test_rows_that_chose_the_threshold_and_labels_from_the_reader_are_pointed_out(read):
    assert "rows of the val split" in str(compare_predictions(read.assign(split="val"), **OPTIONS))
    assert omits(str(compare_predictions(read.assign(split="test"), **OPTIONS)), "These include rows of the")
    assert "agrees with every label" in str(compare_predictions(read.assign(grader=read.label), **OPTIONS))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows, {"threshold": None}, "Pass the model's --threshold"),
        (lambda rows: rows.replace("Yes", "maybe"), {}, "grader is 'maybe', not an answer"),
        (lambda rows: rows.assign(id=rows.id + ".png"), {}, "No value of 'id' matches"),
        (lambda rows: rows.replace("image7", "image3"), {}, "the id 'image3' repeats"),
        (lambda rows: rows.assign(label=rows.label ^ (rows.id == "image5")), {}, "disagree on 'label' for 'image5'"),
        (lambda rows: rows, {"reader": "grdaer"}, "has no column 'grdaer'.*'grader'"),
    ],
)
def test_what_cannot_be_compared_is_refused_by_name(read, change, options, message):
    with pytest.raises(InputError, match=message):
        compare_predictions(
            read.drop(columns="grader"), change(read.drop(columns="score")), id="id", **OPTIONS | options
        )


def test_a_run_keeps_its_own_threshold_in_either_order(trained, command, tmp_path, capsys):
    rows = pd.read_csv(trained / "predictions.csv")
    rows.assign(refer=rows.index % 2)[["image", "refer"]].to_csv(sheet := tmp_path / "clinic.csv", sep=";")
    tables = []
    for typed in ((trained, sheet, "--reader", "refer"), (sheet, trained, "--decision", "refer")):
        command("compare", *typed, "--margin", 0.1, "--replicates", 20, "--out", tmp_path / "out")
        printed = capsys.readouterr().out
        assert printed.startswith(f"The model '{trained.name}' is") and "the reader 'clinic'" in printed
        assert "was chosen on its run's validation split" in printed
        tables.append(pd.read_csv(tmp_path / "out" / "comparison.csv"))
    pd.testing.assert_frame_equal(*tables)
    threshold = json.loads((trained / "run.json").read_text("utf-8"))["threshold"]
    assert tables[0].model[0] == pytest.approx((rows.query("label == 1").probability >= threshold).mean())
    assert "margin of 10 percentage points" in (tmp_path / "out" / "report.html").read_text("utf-8")
