"""Audits that count eyes or patients, and thresholds that differ by row."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from fas_monai import InputError, audit_predictions, compare_predictions
from fas_monai.tables.reading import Table
from fas_monai.tables.units import read_units

OPTIONS = {"score": "score", "label": "label", "groups": "race", "threshold": 0.4, "replicates": 50}


@pytest.fixture
def fields(predictions):
    """Two images of each eye, of which some are ungradable. Some patients have only one positive eye."""
    rng = np.random.default_rng(1)
    predictions.loc[::14, "label"] = 0
    rows = pd.concat([predictions, predictions.assign(score=rng.random(1200))], ignore_index=True)
    graded = rng.random(2400) > 0.2
    return rows.assign(id=rows.index, score=rows.score.where(graded), status=np.where(graded, "ok", "ungradable"))


def by_hand(rows, unit):
    eyes = rows.groupby(["patient", "eye"]).agg({"score": "max", "label": "max", "race": "first"})
    return eyes if unit == "eye" else eyes.fillna({"score": np.inf}).groupby("patient").max().replace(np.inf, np.nan)


def answers_by_hand(rows, unit, threshold=0.4, fields=None):
    def of_eye(eye):
        if (eye.score >= eye.get("cut", threshold)).any():
            return "refer"
        return "clear" if eye.score.count() >= (fields or (2 if eye.score.isna().any() else 1)) else "retake"

    def of_patient(eyes):
        return "refer" if "refer" in set(eyes) else "clear" if list(eyes) == ["clear"] * 2 else "retake"

    eyes = rows.groupby(["patient", "eye"]).apply(of_eye)
    return eyes if unit == "eye" else eyes.groupby("patient").agg(of_patient)


def metrics(rows, **options):
    return audit_predictions(rows, **OPTIONS | options).metrics.set_index(["attribute", "group", "metric"]).sort_index()


@pytest.mark.parametrize(("unit", "count"), [("eye", 1200), ("patient", 600)])
def test_the_command_counts_units_as_pandas_and_scikit_learn_do(fields, unit, count, command, tmp_path):
    fields.rename(columns={"eye": "Laterality"}).to_csv(tmp_path / "p.csv", index=False)
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    command("audit", tmp_path / "p.csv", *flags, "--unit", unit, "--out", tmp_path)
    value = pd.read_csv(tmp_path / "metrics.csv").query("group == 'b'").set_index("metric").value
    units = by_hand(fields, unit).assign(answer=answers_by_hand(fields, unit)).query("race == 'b'")
    graded = units.dropna()
    assert value["auc"] == pytest.approx(roc_auc_score(graded.label, graded.score))
    assert value["sensitivity"] == pytest.approx(recall_score(units.label, units.answer != "clear"))
    assert value["specificity"] == pytest.approx(recall_score(units.label, units.answer != "clear", pos_label=0))
    assert value["retake_rate"] == pytest.approx((units.answer == "retake").mean())
    assert value["gradable_share"] == pytest.approx(len(graded) / len(units)) and len(graded) < len(units)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"The metrics count {count:,} {unit}s, from 2,400 rows." in page and f"<th>{unit.title()}s</th>" in page


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda rows: rows.sample(frac=1, random_state=0), {}),
        (lambda rows: rows.assign(eye=rows.eye.map({"left": "OS", "right": "o.d."})), {}),
        (lambda rows: rows.assign(eye=rows.eye.mask(rows.index < 1200, rows.eye.str[0].str.upper())), {}),
        (lambda rows: rows.assign(eye=rows.eye.str.title() + " eye"), {}),
        (lambda rows: rows.assign(exam_eye=rows.pop("eye").map({"left": 1, "right": 2})), {}),
        (lambda rows: rows.rename(columns={"eye": "oog"}), {"eye": "oog"}),
        (lambda rows: rows.assign(image=rows.patient + "_" + rows.pop("eye") + "_" + rows.id.astype(str)), {}),
        (lambda rows: rows.assign(jpeg=rows.patient + "_" + rows.pop("eye").str[0] + "1.jpg"), {"eye": "jpeg"}),
    ],
)
def test_the_eye_is_found_however_it_is_written(fields, change, options):
    expected = metrics(fields, unit="eye")
    pd.testing.assert_frame_equal(metrics(change(fields), unit="eye", **options), expected)


def test_an_unknown_eye_is_never_merged():
    rows = pd.DataFrame({"patient": [1] * 5 + [2], "eye": ["L", "OS", "", "NA", "OU", "L"]})
    units = read_units(Table.from_frame(rows), "eye", "patient")
    score = np.array([0.2, 0.4, 0.9, 0.1, np.nan, 0.5])
    assert units.scores(score) == pytest.approx([0.4, 0.9, 0.1, np.nan, 0.5], nan_ok=True)
    assert units.take(np.array([2, 5])).patients().tolist() == [0, 1]


def test_a_folder_named_l_is_no_eye():
    rows = pd.DataFrame({"patient": [1, 1], "image": ["/data/l/a.png", "/data/l/b.png"]})
    assert read_units(Table.from_frame(rows), "patient", "patient").scores(np.array([0.2, 0.8])).tolist() == [0.8]


@pytest.mark.parametrize("needed", [1, 2])
def test_an_eye_is_cleared_by_the_number_of_fields_that_was_asked(fields, needed, command, tmp_path):
    answers, label = answers_by_hand(fields, "patient", fields=needed), fields.groupby("patient").label.max()
    fields.to_csv(tmp_path / "p.csv", index=False)
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    command("audit", tmp_path / "p.csv", *flags, "--unit", "patient", "--fields", needed, "--out", tmp_path)
    value = pd.read_csv(tmp_path / "metrics.csv").query("attribute.isna()").set_index("metric").value
    assert value["specificity"] == pytest.approx((answers[label == 0] == "clear").mean())


@pytest.mark.parametrize("unit", ["eye", "patient"])
def test_an_image_without_a_label_causes_no_retake(fields, unit):
    rows = fields.assign(label=fields.label.mask(np.random.default_rng(2).random(len(fields)) < 0.5))
    label = by_hand(rows, unit).label.dropna()
    answers, value = answers_by_hand(rows, unit)[label.index], metrics(rows, unit=unit).value["", ""]
    assert value["sensitivity"] == pytest.approx((answers[label == 1] != "clear").mean())
    assert value["specificity"] == pytest.approx((answers[label == 0] == "clear").mean())
    assert value["retake_rate"] == pytest.approx((answers == "retake").mean())


def test_a_column_of_decisions_holds_whatever_the_score(fields, command, tmp_path):
    referred = (fields.score >= 0.4) | (fields.age > 50)
    rows = fields.assign(call=referred.map({True: "Yes", False: "no"}).where(fields.score.notna()))
    found = metrics(rows, threshold=None, decision="call", unit="patient").value
    expected = metrics(rows.assign(score=fields.score * 0 + referred), unit="patient").value
    for name in ("sensitivity", "specificity", "retake_rate"):
        assert found["", "", name] == expected["", "", name] != metrics(rows, unit="patient").value["", "", name]
    with pytest.raises(InputError, match="not a decision"):
        metrics(rows.replace("Yes", "maybe"), threshold=None, decision="call")


def test_without_eyes_a_patient_is_scored_as_by_the_worse_eye(fields):
    expected = metrics(fields, worse_eye=True)
    pd.testing.assert_frame_equal(metrics(fields.drop(columns="eye"), unit="patient"), expected)
    assert not metrics(fields, unit="patient").equals(expected)


def test_a_patient_in_two_groups_is_in_neither(fields):
    fields.loc[0, "race"] = "a" if fields.race[0] != "a" else "b"
    audit = audit_predictions(fields, unit="patient", **OPTIONS)
    assert audit.metrics.query("group == 'unknown' and metric == 'accuracy'").n.item() == 1
    assert "'race' varies within 1 patient" in str(audit)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows.drop(columns="eye"), {"unit": "eye"}, "Name the column with --eye"),
        (lambda rows: rows.assign(eye=rows.eye.mask(rows.index == 3, "lft")), {"unit": "eye"}, "row 3: eye is 'lft'"),
        (lambda rows: rows.replace("p0", "NA"), {"unit": "patient"}, "whose id is 'NA'"),
        (lambda rows: rows, {"unit": "patient", "worse_eye": True}, "Pass one of them"),
        (lambda rows: rows.assign(cut=rows.index / 2400), {"unit": "eye", "threshold": "cut"}, "share a threshold"),
        (lambda rows: rows.assign(cut=""), {"threshold": "cut"}, "cut is empty"),
        (lambda rows: rows.assign(cut=0.4), {"threshold": "cutt"}, "neither a number nor a column.*mean 'cut'"),
    ],
)
def test_what_cannot_be_counted_is_refused(fields, change, options, message):
    with pytest.raises(InputError, match=message):
        metrics(change(fields), **options)


@pytest.mark.parametrize("unit", ["image", "patient"])
def test_each_fold_has_its_own_threshold(fields, unit, tmp_path):
    fields["cut"] = fields.patient.str[1:].astype(int) % 3 / 5 + 0.2
    fields.assign(cut=fields.cut.where(fields.score.notna())).to_csv(tmp_path / "p.csv", index=False)
    audit = audit_predictions(tmp_path / "p.csv", **OPTIONS | {"threshold": "cut", "unit": unit})
    rows = fields if unit == "image" else by_hand(fields, unit).assign(cut=fields.groupby("patient").cut.first())
    value = audit.metrics.query("attribute == ''").set_index("metric").value
    referred = ~(rows.score < rows.cut) if unit == "image" else answers_by_hand(fields, unit) != "clear"
    assert value["sensitivity"] == pytest.approx(recall_score(rows.label, referred))
    assert value["specificity"] == pytest.approx(recall_score(rows.label, referred, pos_label=0))
    assert "value of &#39;cut&#39; or more" in audit.save(tmp_path).read_text(encoding="utf-8")


def test_a_constant_column_gives_the_intervals_of_its_number(fields):
    pd.testing.assert_frame_equal(metrics(fields.assign(cut=0.4), threshold="cut"), metrics(fields))


def test_a_comparison_counts_units_and_reads_each_models_thresholds(fields, tmp_path):
    other = fields.assign(score=fields.score**2, cut=0.3).sample(frac=1, random_state=0)
    other.to_csv(tmp_path / "b.csv", index=False)
    result = compare_predictions(fields, tmp_path / "b.csv", id="id", unit="patient", threshold_b="cut", **OPTIONS)
    label = by_hand(fields, "patient").label
    a, b = (recall_score(label, answers_by_hand(rows, "patient") != "clear") for rows in (fields, other))
    expected = b - a
    found = result.differences.query("attribute == '' and metric == 'sensitivity'").difference.item()
    assert found == pytest.approx(expected)
    assert "the same 600 patients" in result.save(tmp_path).read_text(encoding="utf-8")
    with pytest.raises(InputError, match="disagree on:\n  'eye'"):
        compare_predictions(fields, other.assign(eye="left"), id="id", unit="eye", **OPTIONS)


@pytest.mark.parametrize("options", [{"unit": "patient"}, {"worse_eye": True}])
def test_a_refused_eye_never_makes_a_diseased_patient_healthy(predictions, options):
    refused = (predictions["eye"] == "left") & (predictions.index < 200)
    rows = predictions.assign(status=np.where(refused, "refused: the image is blank", "ok"))
    rows.loc[refused, ["label", "score"]] = 1, np.nan
    audit = audit_predictions(rows, **OPTIONS | options)
    whole = rows[200:].groupby("patient")[["label", "score"]].max()
    found = audit.metrics.query("metric == 'auc'").iloc[0]
    assert (found.n, found.value) == (500, pytest.approx(roc_auc_score(whole.label, whole.score)))
    value = audit.metrics.query("attribute == ''").set_index("metric").value
    seen = rows[:200].groupby("patient").score.max() >= 0.4
    detected, positives = seen.sum() + (whole.score[whole.label == 1] >= 0.4).sum(), 100 + whole.label.sum()
    assert value["sensitivity"] == pytest.approx((detected + (~seen).sum()) / positives)
    assert value["sensitivity_from_retakes"] == pytest.approx((~seen).sum() / positives)
    assert f"{detected} detected and {(~seen).sum()} retakes" in audit.verdict[2]


def test_a_patient_with_a_training_image_is_left_out_whole(predictions):
    rows = predictions.assign(status="ok")
    rows.loc[[0, 2], ["status", "score"]] = "refused: the model was trained or tuned on this image", np.nan
    found, expected = (metrics(table, unit="patient").value for table in (rows, rows[4:]))
    pd.testing.assert_series_equal(found, expected)


def test_a_patient_with_one_eye_is_never_cleared(predictions):
    cleared = predictions.groupby("patient").filter(lambda rows: rows.score.max() < 0.4 and not rows.label.any())
    value = metrics(predictions.drop(cleared.index[:6:2]), unit="patient").value["", ""]
    negatives = predictions.query("label == 0").patient.nunique()
    assert value["specificity"] == pytest.approx((len(cleared) / 2 - 3) / negatives)
    assert value["retake_rate"] == pytest.approx(3 / 600)
