"""What predicts the label without the image, on synthetic tables and on the real manifests."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import TargetEncoder

from fas_monai.audit.page import render
from fas_monai.images.admission import ImageMeasurements
from fas_monai.stats.one_variable import FOLDS, PatientFolds, quantile_bins
from fas_monai.tables.manifest import Layout, Manifest
from fas_monai.tables.ordering import natural_ranks
from fas_monai.tables.reading import Table
from fas_monai.training.leakage import find_leakage

IDS = "the order of the patient ids"


def eyes(rng, patients=300, **columns):
    """Both eyes of patients who were collected in random order. Each of `columns` maps their labels to its cells."""
    label = (rng.random(patients) < 0.3) * 1
    rows = pd.DataFrame({"patient": [f"p{n}" for n in range(patients)], "label": label})
    rows = rows.assign(**{name: cells(label) for name, cells in columns.items()}).loc[np.repeat(range(patients), 2)]
    return rows.assign(image=[f"{n}.png" for n in rng.permutation(len(rows))]).reset_index(drop=True)


def check(rows, images=None, root=Path("/absent"), **layout):
    manifest = Manifest(Table.from_frame(rows.astype(str)), Layout(**layout), root)
    images = images or [ImageMeasurements(shape=[64, 64])] * len(rows)
    return find_leakage(manifest, images, np.arange(len(rows)))


def found(leakage):
    return {association.name for association in leakage.found}


@pytest.mark.parametrize("seed", [0, 1, 2, 104])
def test_the_auc_is_that_of_scikit_learns_target_encoder_on_folds_of_whole_patients(seed):
    rng = np.random.default_rng(seed)
    patient, bins = rng.integers(0, 80, 200), rng.integers(0, 30, 200)
    label = (rng.random(200) < 0.2 + 0.4 * (bins % 3 == 0)) * 1
    folds, aucs = PatientFolds(label, patient), []
    rows_each = pd.Series(label).groupby([patient, label]).transform("size")
    assert pd.Series(folds.fold).groupby(patient).nunique().max() == 1
    for tested in folds.fold == np.arange(FOLDS)[:, None]:
        encoder = TargetEncoder(smooth=1.0).fit(bins[~tested, None], label[~tested])
        score = encoder.transform(bins[tested, None])[:, 0].round(12)
        aucs.append(roc_auc_score(label[tested], score, sample_weight=1 / rows_each[tested]))
    assert folds.auc(bins).value == pytest.approx(np.mean(aucs))


def test_the_standard_error_is_the_spread_over_new_patients():
    rng, patient, aucs = np.random.default_rng(0), np.repeat(np.arange(600), 3), []
    for _ in range(300):
        label = rng.random(600) < 0.3
        bins = quantile_bins((1.5 * label + rng.normal(size=600))[patient], 600)
        aucs.append(PatientFolds(label[patient], patient).auc(bins))
    assert np.mean([auc.se for auc in aucs]) == pytest.approx(np.std([auc.value for auc in aucs]), rel=0.15)


@pytest.mark.parametrize(("patients", "prevalence"), [(60, 0.3), (500, 0.3), (3000, 0.02)])
def test_ten_useless_variables_rarely_raise_an_alarm(patients, prevalence):
    """They are the same in all of a patient's images, of which some have dozens."""
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        patient = np.repeat(np.arange(patients), rng.zipf(2, patients).clip(max=40))
        folds = PatientFolds((rng.permutation(patients) < prevalence * patients)[patient], patient)
        variables = [rng.integers(0, levels, patients)[patient] for levels in (2, 3, 5, 20, 10**6) * 2]
        alarms += any(folds.auc(quantile_bins(values, patients)).interval(10)[0] > 0.5 for values in variables)
    assert alarms <= 2


def test_cells_are_ordered_as_numbers_as_dates_and_as_ids():
    days = pd.date_range("2023-12-01", periods=90)
    for cells in (days.strftime("%d/%m/%Y"), [f"P-{n}" for n in range(90)], [f"{n / 8 - 3}" for n in range(90)]):
        assert natural_ranks(pd.Series(cells)[::-1]).tolist() == list(range(90))[::-1]


def test_cases_in_the_middle_of_the_ids_raise_a_caution_and_a_random_order_does_not():
    rows = eyes(np.random.default_rng(0))
    assert not check(rows).found and IDS in check(rows).at_chance
    leakage = check(rows.assign(label=((rows.index >= 160) & (rows.index < 360)) * 1))  # p80 to p179
    assert found(leakage) == {IDS} and leakage.found[0].auc > 0.95
    assert IDS in leakage.cautions[0] and "another site" in leakage.cautions[0]


def test_a_diagnosis_a_risk_factor_and_names_after_the_class_raise_no_caution():
    rng = np.random.default_rng(0)
    rows = eyes(rng, disease=lambda y: np.where(y, "DME", "none"), age=lambda y: rng.normal(50 + 15 * y, 10).round())
    leakage = check(rows.assign(image=rows["disease"] + "/" + rows["disease"] + "_" + rows["image"]))
    assert found(leakage) == {"the column 'disease'", "the column 'age'"} and not leakage.cautions
    assert "The network never sees a column" in leakage.summary


def test_the_size_and_format_of_the_files_are_found(tmp_path):
    rows = eyes(np.random.default_rng(0), 100)
    rows["image"] = rows["image"].mask(rows["label"] == 1, rows["image"].str.replace("png", "jpg"))
    for name, label in zip(rows["image"], rows["label"], strict=True):
        (tmp_path / name).write_bytes(b"x" * (10 + label))
    leakage = check(rows, [ImageMeasurements(shape=[64, 64 + label]) for label in rows["label"]], tmp_path)
    assert found(leakage) == {"the files' size in bytes", "the files' format", "the images' width"}
    assert all(association.is_warning for association in leakage.found)


def test_a_small_site_is_not_hidden_by_a_large_one_and_its_name_stays_text():
    rows = eyes(np.random.default_rng(0), 2000).assign(site="large")
    rows.loc[:199, ["site", "label"]] = [["<b>small", int(n < 60)] for n in range(200)]
    leakage = check(rows)
    assert f"{IDS} at the site <b>small" in leakage.cautions[0] and found(leakage) == {f"{IDS} at the site <b>small"}
    page = render("audit/leakage.html", leakage=leakage)
    assert "&lt;b&gt;small" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("layout", "target"),
    [
        ({"task": "grades", "label_column": "grade", "positive": ["2", "3", "4"]}, "grade 3 or more"),
        ({"task": "classes", "label_column": "grade"}, "3"),
        ({"task": "findings", "label_column": "label,oedema"}, "oedema"),
        ({"refer": ["oedema"]}, "oedema"),
    ],
)
def test_every_task_names_the_target_that_is_predicted(layout, target):
    rng = np.random.default_rng(0)
    rows = eyes(rng, 600, grade=lambda y: rng.integers(0, 5, len(y)))
    rows["camera"] = rows["grade"] == 3 if target == "3" else rows["grade"] >= 3
    rows["oedema"] = (rows["camera"] * 1).astype(str).mask(rows.index % 7 == 0, "")
    by_name = {association.name: association for association in check(rows, **layout).associations}
    assert (by_name["the column 'camera'"].target, by_name["the column 'camera'"].auc) == (target, 1)
    assert not {f"the column '{name}'" for name in layout.get("label_column", "label").split(",")} & set(by_name)


def test_too_few_patients_are_no_all_clear():
    assert "too few patients" in check(eyes(np.random.default_rng(0), 8)).summary


@pytest.mark.parametrize("sites", [["mexico"], ["mexico", "octdl"]])
def test_the_mexican_patient_numbers_are_found(sites, real_data):
    rows = pd.read_csv(real_data / "bscans" / "manifest.csv").query("split != 'test'")
    leakage = check(rows[rows["site"].isin(sites)], label_column="dme")
    best = next(association for association in leakage.found if association.variable == IDS)
    assert best.is_warning and best.auc > 0.9 and best.site == "mexico" * (len(sites) > 1)
