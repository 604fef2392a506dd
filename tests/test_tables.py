"""Users' own tables: who the patients are, which rows are the test set, and what a cell means."""

import gzip

import numpy as np
import pandas as pd
import pytest
from conftest import run_config
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import recall_score, roc_auc_score

from fas_monai import InputError, add_groups, audit_predictions, compare_predictions, compute_es_auc
from fas_monai.tables.manifest import Layout, Manifest
from fas_monai.tables.splits import split_by_patient

OPTIONS = {"score": "score", "label": "label", "groups": "race", "replicates": 30}
UNKNOWN = ["", "-1", "nan", "NaN", "N/A", "#N/A", "NULL", "NA", "unknown", "<NA>"]


@pytest.fixture
def audit(command, tmp_path):
    """Saves a table, runs the command on it, and returns the metrics and the page."""

    def run(rows, **flags):
        rows.to_csv(tmp_path / "p.csv", index=False)
        words = [word for name, value in (OPTIONS | flags).items() for word in (f"--{name}", value)]
        command("audit", tmp_path / "p.csv", *words, "--out", tmp_path / "out")
        table = pd.read_csv(tmp_path / "out" / "metrics.csv", keep_default_na=False, na_values={"value": ""})
        page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8").replace("&#39;", "'")
        return table.set_index(["attribute", "group", "metric"]).sort_index(), page

    return run


def metrics(rows, **options):
    return audit_predictions(rows, **OPTIONS | options).metrics


def sizes(rows, groups, **options):
    table = metrics(rows, groups=groups, **options).query("metric == 'auc' and group != ''")
    return dict(zip(table.group, table.n, strict=True))


def manifest(rows, folder, stored=False, **layout):
    rows.to_csv(folder / "m.csv", index=False)
    found = Manifest(Layout(**layout).read(folder / "m.csv"), Layout(**layout), folder, stored=stored)
    found.problems.raise_any()
    return found


@pytest.fixture
def eyes():
    people = np.arange(40) // 2
    names = [f"{person}_{side}" for person, side in zip(people, ["left", "right"] * 20, strict=True)]
    return pd.DataFrame({"image": names, "label": people % 2, "who": people})


@pytest.mark.parametrize("name", ["patient", "patient_id", "PatientID", "Subject", "MRN", "anon_participant_no"])
def test_the_patient_column_is_found_everywhere(name, predictions, eyes, tmp_path):
    rows = predictions.rename(columns={"patient": name, "age": "patient age"})
    pd.testing.assert_frame_equal(metrics(rows), metrics(predictions, patient="patient"))
    found, named = (
        compare_predictions(rows, rows.eval("score = score + label / 9"), id="id", patient=p, **OPTIONS)
        for p in (None, name)
    )
    pd.testing.assert_frame_equal(found.differences, named.differences)
    assert f"The column '{name}' said which rows" in str(found)
    assert manifest(eyes.rename(columns={"who": name}), tmp_path).patients.nunique() == 20


def test_the_command_names_the_patient_column_and_takes_none(predictions, audit):
    assert "The column 'Subject ID' said" in audit(predictions.rename(columns={"patient": "Subject ID"}))[1]
    assert "each taken to be a different patient" in audit(predictions, patient="none")[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop(columns="who"), "0_left and 0_right look like two eyes.*--patient_pattern"),
        (lambda rows: rows.assign(image=range(40)).rename(columns={"who": "ID"}), "'ID' repeat.*--patient_column"),
        (lambda rows: rows.assign(mrn=rows.who, subject=range(40)), "disagree: 'mrn', 'subject'"),
    ],
)
def test_rows_that_seem_to_share_patients_are_refused(change, message, eyes, audit, tmp_path):
    with pytest.raises(InputError, match=message):
        manifest(change(eyes), tmp_path)
    assert manifest(change(eyes), tmp_path, patient_column="none").patients is None
    with pytest.raises(SystemExit, match=r"Pass --patient\b"):
        audit(change(eyes).assign(score=0.5, race="a"))


def test_rows_without_an_id_do_not_become_one_patient(predictions):
    with pytest.raises(InputError, match="whose id is 'NA'"):
        metrics(predictions.replace(["p0", "p1"], "NA"), groups=[], worse_eye=True)


def test_other_columns_of_a_data_frame_may_hold_anything(predictions):
    rows = predictions.assign(features=list(np.ones((1200, 3))), kept=True, seen=pd.Timestamp("2024-01-01"))
    pd.testing.assert_frame_equal(metrics(rows.astype({"race": "category"})), metrics(predictions))


def test_the_ids_of_sites_are_no_patients(eyes, tmp_path):
    assert manifest(eyes.assign(image=range(40), site_id=eyes.who % 3), tmp_path).patients is None


@pytest.mark.parametrize("form", ["{}_{}.jpg", "P{:03d}{}", "{1}/{0}.png", "scans/{}_{}2.jpg"])
@pytest.mark.parametrize("sides", [("left", "right"), ("OS", "OD"), ("L", "R")])
def test_file_names_are_patients_only_in_a_stored_run(form, sides, eyes, tmp_path):
    rows = eyes.assign(image=[form.format(*pair) for pair in zip(eyes.who, sides * 20, strict=True)])
    assert list(pd.factorize(manifest(rows, tmp_path, True, patient_column="image").patients)[0]) == list(eyes.who)
    with pytest.raises(InputError, match="Add --patient_pattern"):
        manifest(rows, tmp_path, patient_column="image")


def test_a_patient_typed_in_two_letter_cases_cannot_be_in_two_splits(tmp_path):
    rows = pd.DataFrame({"image": ["a", "b"], "label": [0, 1], "patient": ["p1", "P1"], "split": ["train", "test"]})
    with pytest.raises(InputError, match="patient 'P1' is in more than one split"):
        manifest(rows, tmp_path)


def test_training_keeps_to_the_users_patients_and_split(tiny, tmp_path):
    rows = pd.read_csv(tiny["manifest"], dtype=str).rename(columns={"patient": "PatientID", "split": "use"})
    rows.replace({"use": {"train": "Training", "val": "validation"}}).to_csv(tmp_path / "m.csv", index=False)
    table = {"manifest": tmp_path / "m.csv", "dataset_dir": tiny["manifest"].parent}
    run_config("train", output_dir=tmp_path / "run", **tiny | table)
    assert list(pd.read_csv(tmp_path / "run" / "predictions.csv").image) == list(rows.query("use == 'test'").image)
    rows.assign(use=np.roll(rows.use, 1)).to_csv(tmp_path / "m.csv", index=False)
    with pytest.raises(InputError, match="is in more than one split"):
        run_config("train", output_dir=tmp_path / "leak", **tiny | table)


@pytest.mark.parametrize("name", ["split", "set", "partition"])
def test_the_audit_takes_the_test_rows(name, predictions, audit):
    rows = predictions.assign(**{name: np.repeat(["train", "Validation", "test"], 400)})
    table, page = audit(rows.assign(score=rows.score.mask(rows.index < 5)))
    assert table.value["", "", "auc"] == pytest.approx(roc_auc_score(rows.label[800:], rows.score[800:]))
    assert f"By the column '{name}', 400 rows are in the test split" in page
    assert [metrics(rows, split=split).n[0] for split in ("val", "all")] == [400, 1200]
    assert metrics(rows.assign(**{name: rows.index % 5})).n[0] == 1200


def test_a_stored_table_is_read_as_it_was_trained_with_cautions(eyes, tmp_path):
    rows = eyes.assign(label=["sick", "well", "wel", "sick"] * 10, split=["train", "test"] * 20)
    found = manifest(rows, tmp_path, stored=True, positive=["sick"])
    assert found.labels.sum() == 20 and "two eyes" in found.cautions[0] and "wel, well" in found.cautions[1]
    assert audit_predictions(rows, replicates=20, **found.audit_options() | {"score": "who"}).metrics.n[0] == 40
    assert "flatters it: 20." in manifest(rows.assign(mrn=rows.who), tmp_path, True, positive=["sick"]).cautions[1]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 1), st.integers(0, 60)), min_size=1, max_size=60))
def test_a_split_keeps_copies_and_their_patients_together(rows):
    patients, labels, content = np.array(rows).T
    split = split_by_patient(patients, labels, labels * 0, 0, [str(key or "") for key in content])
    links = coo_array((content > 0, (patients, 41 + content)), shape=(102, 102)).tocsr()
    links.eliminate_zeros()
    assert pd.Series(split).groupby(connected_components(links)[1][patients]).nunique().max() == 1
    alone = split_by_patient(patients, labels, labels * 0, 0, [str(row) for row in range(len(rows))])
    assert list(alone) == list(split_by_patient(patients, labels, labels * 0, 0))


def test_unknown_values_are_the_same_in_the_library_and_the_command(predictions, audit):
    typed = predictions.assign(
        race=[*UNKNOWN * 10, *predictions.race[100:]], age=[*UNKNOWN * 10, *predictions.age[100:]]
    )
    table, page = audit(typed, groups="race,age:50", cross=False)
    assert table.n["race", "unknown", "auc"] == table.n["age", "unknown", "auc"] == 100
    expected = compute_es_auc(typed.score, typed.label, [*[None] * 100, *typed.race[100:]])
    assert table.value["race", "", "es_auc"] == pytest.approx(expected)
    for form in (typed.race, np.array([*[np.nan] * 100, *typed.race[100:]])):
        assert compute_es_auc(typed.score, typed.label, form) == expected
    assert add_groups(typed.to_dict("records"), "race")[1] == ["a", "b", "c"]
    assert "In 'race', '#N/A', '-1'" in page
    table, _ = audit(typed, known="NA,-1")
    assert [table.n["race", group, "auc"] for group in ("NA", "-1", "unknown")] == [10, 10, 80]


def test_minus_one_is_a_number_among_negative_numbers(predictions):
    rows = predictions.assign(sphere=[-4, -1, 2] * 400, age=[-99, 999, 30, 60] * 300)
    assert sizes(rows, "sphere:1") == {"under 1": 800, "1 and over": 400}
    assert sizes(rows, "age:50") == {"under 50": 300, "50 and over": 300, "unknown": 600}


def test_f_and_female_are_one_group(predictions, audit):
    spelt = predictions.assign(
        sex=predictions.sex.where(predictions.index < 200, predictions.sex.map({"F": "Female", "M": "male"}))
    )
    table, page = audit(spelt, groups="sex")
    assert table.n["sex", "Female", "auc"] == (predictions.sex == "F").sum() and "F = Female, M = male" in page
    assert "same scores" in str(compare_predictions(predictions, spelt, id="id", **OPTIONS | {"groups": "sex+race"}))


def test_no_label_counts_as_healthy_by_default(predictions, audit, tmp_path):
    words = predictions.label.map({0: "No DR", 1: "Referable"})
    words[:10], words[words.index[predictions.label == 1][-3:]] = "Not gradable", "Referrable"
    rows = predictions.assign(label=words)
    with pytest.raises(
        SystemExit, match=r"'No DR' \(\d+\), 'Referrable' \(3\). Name the negative ones with --negative"
    ):
        audit(rows, positive="Referable")
    with pytest.raises(SystemExit, match="'Referrable', which is no class"):
        audit(rows, positive="Referable", negative="No DR")
    table, page = audit(rows, positive="Referable,Referrable")
    assert table.value["", "", "auc"] == pytest.approx(roc_auc_score(predictions.label[10:], predictions.score[10:]))
    assert "10 images whose label is ungradable" in page
    found = manifest(rows, tmp_path, image_column="id", positive=["Referable", "Referrable"])
    assert list(found.labels) == list(predictions.label[10:]) and found.notes[0].endswith("ungradable: 10.")


def test_a_grade_above_the_scale_is_not_healthy(predictions, audit):
    rows = predictions.assign(label=[9] * 4 + list(predictions.label * 2 + predictions.index % 2)[4:])
    with pytest.raises(SystemExit, match=r"'9' \(4\)"):
        audit(rows, positive="2,3,4")
    table, _ = audit(rows, positive="2,3,4", ungradable=9)
    assert (table.n["", "", "auc"], table.positives["", "", "auc"]) == (1196, predictions.label[4:].sum())


def test_ages_as_hospitals_write_them(predictions):
    rows = predictions.assign(
        age=["89+", ">89", "090Y", "\N{GREATER-THAN OR EQUAL TO} 90", "64 years", "060M", "<1", "40-49"] * 150
    )
    assert sizes(rows, "age:18:65") == {"under 18": 300, "18 to under 65": 300, "65 and over": 600}
    with pytest.raises(InputError, match=r"'89\+', which could be in two of the bands"):
        sizes(rows, "age:90")


def test_percentages_and_y_and_n(predictions, audit):
    typed = predictions.assign(
        score=predictions.score.map("{:.0%}".format), label=predictions.label.map({0: "N", 1: "y"})
    )
    with pytest.raises(SystemExit, match=r"50% is --threshold 0\.5"):
        audit(typed, threshold=57)
    table, _ = audit(typed, threshold=0.57)
    assert table.value["", "", "sensitivity"] == recall_score(predictions.label, predictions.score >= 0.57)
    assert table.value["", "", "brier"] == pytest.approx(((predictions.score - predictions.label) ** 2).mean())


def test_a_compressed_table(predictions, tmp_path):
    (tmp_path / "p.csv.gz").write_bytes(packed := gzip.compress(predictions.to_csv().encode("utf-16")))
    pd.testing.assert_frame_equal(metrics(tmp_path / "p.csv.gz"), metrics(predictions))
    (tmp_path / "p.csv.gz").write_bytes(packed[:-50])
    with pytest.raises(InputError, match="not a whole gzip file"):
        metrics(tmp_path / "p.csv.gz")


@pytest.mark.parametrize("form", ["images/{}", "\\images\\{}.jpeg", "/images/{}"])
def test_paths_as_public_tables_give_them(form, eyes, tmp_path):
    (tmp_path / "images").mkdir()
    files = [tmp_path / "images" / f"{name}.jpeg" for name in eyes.image]
    for path in (*files, files[0].with_suffix(".json")):
        path.touch()
    rows = eyes.assign(image=eyes.image.map(form.format), patient=eyes.who)
    assert manifest(rows, tmp_path).paths == files
    files[1].with_suffix(".png").touch()
    with pytest.raises(InputError, match=r"row 3: images/0_right: several files have this name \(.jpeg, .png\)"):
        manifest(rows.assign(image="images/" + eyes.image), tmp_path)


def test_one_cause_gets_one_line(tiny, tmp_path):
    with pytest.raises(InputError, match=r"row 2: .* Likewise rows 3 \(.*120 in all") as caught:
        run_config("train", output_dir=tmp_path / "run", **tiny | {"dataset_dir": tmp_path})
    assert len(str(caught.value).splitlines()) == 2
    assert f"there is no such file in {tmp_path} (--dataset_dir " in str(caught.value)


def test_a_column_for_each_eye(tmp_path):
    wide = pd.DataFrame({"Left-Fundus": ["a", "c"], "Right-Fundus": ["b", ""], "L": [0, 1], "R": [1, ""], "ID": [7, 8]})
    layout = {"image_column": "Left-Fundus,Right-Fundus", "label_column": "L,R", "attribute": ["eye"]}
    found = manifest(wide, tmp_path, **layout)
    for own in (found, manifest(found.table.frame, tmp_path, stored=True, **layout)):
        assert ([path.name for path in own.paths], list(own.labels)) == (["a", "b", "c"], [0, 1, 1])
        assert (list(own.groups.codes), list(pd.factorize(own.patients)[0])) == ([0, 1, 0], [0, 0, 1])
    with pytest.raises(InputError, match="another order"):
        manifest(wide, tmp_path, **layout | {"label_column": "R,L"})


def test_training_on_a_workbook_with_a_column_for_each_eye(tiny, tmp_path):
    rows = pd.read_csv(tiny["manifest"], dtype=str)
    wide = rows[::2].rename(columns={"image": "Left-Fundus"}).assign(**{"Right-Fundus": list(rows.image[1::2])})
    wide.drop(columns=["patient", "split"]).to_excel(tmp_path / "m.xlsx", index=False)
    table = {"manifest": tmp_path / "m.xlsx", "dataset_dir": tiny["manifest"].parent, "report": True}
    table["image_column"] = "Left-Fundus,Right-Fundus"
    with pytest.raises(InputError, match="no patient column"):
        run_config("train", output_dir=tmp_path / "run", **tiny | table)
    run_config("train", output_dir=tmp_path / "run", patient_column="none", **tiny | table)
    split = pd.read_csv(tmp_path / "run" / "split.csv")
    assert list(split.image) == list(rows.image) and list(split.split[::2]) == list(split.split[1::2])
    run_config("evaluate", output_dir=tmp_path / "run", replicates=20)
    metrics = [pd.read_csv(tmp_path / name / "metrics.csv").iloc[0] for name in ("run", "run_eval")]
    assert (metrics[0].value, metrics[0].n) == (pytest.approx(metrics[1].value), metrics[1].n)


def test_training_takes_the_flags_for_labels_and_groups(tiny, command, tmp_path):
    rows = pd.read_csv(tiny["manifest"], dtype=str).replace({"group": {"minority": "NA"}})
    rows["label"] = rows.label.map({"0": "none", "1": "severe"}).mask(rows.index < 3, "mild").mask(rows.index == 3, "U")
    rows.to_csv(tmp_path / "m.csv", index=False)
    flags = tiny | {"manifest": tmp_path / "m.csv", "dataset_dir": tiny["manifest"].parent, "report": True}
    flags |= {"output_dir": tmp_path / "run", "positive": "severe", "ungradable": "U", "known": "NA"}
    with pytest.raises(InputError, match="with --negative"):
        run_config("train", **flags)
    run_config("train", negative="none,mild", **flags)
    assert "as their label is ungradable: 1." in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    command("compare", tmp_path / "run", tmp_path / "run", "--replicates", 20, "--out", tmp_path / "out")
    assert "NA" in set(pd.read_csv(tmp_path / "out" / "comparison.csv", keep_default_na=False).group)


@pytest.mark.parametrize("parts", [("train", "eval"), ("train", "val", "internal_test", "external_test")])
def test_a_split_in_other_words_is_never_ignored(parts, predictions):
    rows = predictions.assign(set=np.resize(np.repeat(parts, 2), len(predictions)))
    with pytest.raises(InputError, match="--split_column"):
        metrics(rows, groups="sex")
    with pytest.raises(InputError, match="--split_column"):
        metrics(predictions.assign(split=predictions.index // 2 % 3), groups="sex")
    named = predictions.assign(set=np.resize(np.repeat(["Training set", "Test set"], 2), len(predictions)))
    assert metrics(named, groups="sex")["n"].max() == 600


@pytest.mark.parametrize("name", ["hash_mrn", "eid", "RID", "pseudonym", "chart_no", "individual"])
def test_other_names_of_a_repeating_id_are_refused(name, predictions):
    with pytest.raises(InputError, match=f"the values of '{name}' repeat"):
        metrics(predictions.drop(columns="id").rename(columns={"patient": name}), groups="sex")


@pytest.mark.parametrize("sides", [("_LE", "_RE"), ("_lefteye", "_righteye"), ("LeftEye", "RightEye")])
def test_other_names_of_two_eyes_are_refused(sides, predictions):
    files = [f"{row // 2}{sides[row % 2]}.jpg" for row in predictions.index]
    with pytest.raises(InputError, match="two eyes of one patient"):
        metrics(predictions.drop(columns=["id", "patient"]).assign(image=files), groups="sex")
