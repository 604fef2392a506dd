"""`fas-monai monitor`, on synthetic deployments with planted changes."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from conftest import omits, run_config
from scipy import stats
from scipy.special import expit
from sklearn.metrics import recall_score, roc_auc_score

from fas_monai import InputError
from fas_monai.deploy.ledger import LEDGER, transaction
from fas_monai.deploy.monitor.drift import Alert, DriftTest, compare, find_alerts, untested
from fas_monai.deploy.monitor.matching import match
from fas_monai.deploy.monitor.options import MonitorOptions
from fas_monai.deploy.monitor.visits import visit_table
from fas_monai.deploy.schema import DeployedModel, LedgerImage
from fas_monai.stats.drift import Moments, shift, sketch
from fas_monai.tables.reading import Table
from tests.screened import screened

STANDARD = {
    "scores": Moments(400, np.array([-1.0]), np.array([[1.125]])),
    "features": Moments(400, np.zeros(16), np.eye(16)),
}
MODEL = DeployedModel(
    "m", "1", 0.5, reference={"source": "validation"} | {name: one.to_json() for name, one in STANDARD.items()}
)


def visits(month, count=80, device="A", score=0.0, features=0.0, poor=0.02):
    """Two images for each patient, which share most of their score and all of their features."""
    rng, images = np.random.default_rng([month, *device.encode()]), []
    for i in range(count):
        own, x = rng.normal(score - 1), (rng.normal(size=16) + features / 4).astype("<f4").tobytes()
        for eye in ("left", "right"):
            patient, p = f"0{month:02d}{i:03d}{len(device)}", float(expit(own + rng.normal(0, 0.5)))
            result = ("ungradable", None, "", None) if rng.random() < poor else ("ok", p, "", x)
            name, day = f"{patient}{eye}", f"2024-{month:02d}-{i % 28 + 1:02d}"
            images.append(LedgerImage(name, "", "", f"1.2.{patient}", patient, name, eye, day, device, *result))
    return images


def table_of(images):
    return visit_table(screened(images, MODEL))


def add(folder, images, model):
    """The visits stay open, so the monitor finds their answers itself."""
    with transaction(folder / LEDGER) as ledger:
        ledger.add_model(model)
        for visit, members, *_ in screened(images, model):
            ledger.add_visit(visit)
            ledger.open_visit(visit.key)
            for image in members:
                ledger.add_image(image)


def deployment(folder, images):
    folder.mkdir()
    (folder / LEDGER).touch()
    with transaction(folder / LEDGER) as ledger:
        ledger.create()
    add(folder, images, MODEL)
    return folder


def alerts(*months, reference=STANDARD):
    table = table_of([image for month in months for image in month])
    found = find_alerts(compare(table, reference), table)
    return {(*own.latest[:3], int(own.since[5:]), own.is_current) for own in found}


def page(folder):
    return BeautifulSoup((folder / "report.html").read_text(), "html.parser")


def test_one_dimension_is_welchs_test_and_sixteen_keep_their_level():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=200), rng.normal(-0.5, 2, 40)
    found = shift(Moments.of(a), Moments.of(b))
    assert found.p == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue)
    assert found.size == pytest.approx(stats.ttest_ind(b, a).statistic * np.sqrt(1 / 200 + 1 / 40))
    draws = [[Moments.of(rng.normal(0, s, (n, 16))) for n, s in ((200, 1), (40, 2))] for _ in range(300)]
    assert stats.kstest([shift(*pair).p for pair in draws], "uniform").pvalue > 0.01
    narrow = [Moments.of(sketch(rng.normal(mean, 1, (500, 4)))) for mean in (0, 0.5)]  # Its covariance is singular.
    assert shift(*narrow).size == pytest.approx(1, abs=0.15)
    assert shift(*[Moments.of(np.ones(40))] * 2) == (0, 1) and Moments.of(a, np.arange(200) % 29) is None


def test_stored_sketches_stay_comparable():
    assert sketch(np.arange(4.0)).tolist() == [1, 0, 0, 2, -3, 1, 0, 0, 0, 2, -2, 0, 2, 0, 0, 3]


def test_an_alert_says_what_moved_on_which_device_and_since_when():
    steady = [visits(month) for month in range(1, 7)]
    assert alerts(*steady) == set()
    assert alerts(*steady, visits(7, features=2), visits(8, features=2)) == {
        ("", against, "features", 7, True) for against in ("reference", "start")
    }
    assert alerts(*steady, visits(7, poor=0.3), visits(8)) == {("", "start", "ungradable", 7, False)}
    moved = {own[2] for own in alerts(*steady, visits(7, score=1.5), reference={})}
    assert moved == {"scores", "referral"}
    small = [
        visits(month, 16, "BB", features=3 * (month > 4)) for month in range(1, 7)
    ]  # It is tested every second month.
    assert {own for own in alerts(*steady, *small) if own[0]} == {
        ("BB", against, "features", 5, True) for against in ("reference", "start")
    }


def test_a_lasting_difference_is_one_alert():
    months = [f"2024-0{month}" for month in range(1, 6)]
    tests = [
        DriftTest("", "start", "scores", m, m, 0.3, p)
        for m, p in zip(months, (0.01, 1e-4, 0.01, 1e-4, 0.2), strict=True)
    ]
    assert find_alerts(tests, pd.DataFrame({"device": "", "month": months})) == [Alert("2024-02", tests[3], False)]


def test_a_site_that_always_differed_still_sees_a_change_and_a_dead_camera_is_noticed():
    site = [visits(month, features=2) for month in range(1, 5)]
    expected = {("", "reference", "features", 1, True), ("", "start", "features", 5, True)}
    assert alerts(*site, visits(5, features=4)) == expected
    assert ("", "start", "ungradable", 5, True) in alerts(*site, visits(5, poor=1))


def test_the_page_and_its_tables(command, tmp_path, capsys):
    name = "=<script>B"
    images = [*visits(1), *visits(2), *visits(4, 60, name, features=3, poor=0.1)]
    images.append(images[0]._replace(uid="x", scan="x", study="x", date=""))
    folder = deployment(tmp_path / "d", images)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for _ in range(2):
        command("monitor", folder, "--out", tmp_path / "out")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    rows = pd.read_csv(tmp_path / "out" / "months.csv").set_index(["device", "month"])
    assert rows.loc["all devices", "visits"].tolist() == [80, 80, 0, 60]
    april = pd.DataFrame(images).query("date >= '2024-04'")
    highest, row = april.groupby("patient")["probability"].max(), rows.loc[f"'{name}", "2024-04"]
    assert row["ungradable_share"] == pytest.approx(april["probability"].isna().mean()) and row["images"] == 120
    assert row["referral_rate"] == pytest.approx((highest >= 0.5).mean())
    assert row["features_from_reference"] == pytest.approx(3, abs=0.4)
    shown, said = page(tmp_path / "out"), capsys.readouterr().out
    line = f"Alert for {name}, since April 2024. Compared with the deployment's first visits, the images look different"
    assert line in shown.find(id="verdict").text and line in said and not shown.find("script")
    steps = shown.find("h2", string="What to do next").find_next_sibling().text
    assert f"Find out what changed for {name} in April 2024" in steps and "--diagnoses" in steps
    recent = pd.DataFrame(images).query("date >= '2024-02'").groupby("patient")["probability"].max()
    assert shown.select_one(".tile b").text == f"{(recent >= 0.5).mean():.0%}"
    assert "without a date, which are left out: 1" in said and len(shown.find_all("svg")) == 2
    assert "AUC" not in shown.text and "0100" not in shown.find("table").text
    assert set(pd.read_csv(tmp_path / "out" / "alerts.csv")["since"]) == {"2024-04"}
    (tmp_path / "out" / "alerts.csv").write_text("mine")
    with pytest.raises(SystemExit, match="did not write"):
        command("monitor", folder, "--out", tmp_path / "out")
    with pytest.raises(SystemExit, match="not a deployment"):
        command("monitor", tmp_path, "--out", tmp_path / "other")


def test_the_page_names_the_devices_that_were_not_tested_for_drift(command, tmp_path):
    images = [*visits(1), *visits(2, 5), *visits(3, 40, "BB"), *visits(3, 12, "CCC")]
    table = table_of(images)
    assert untested(table, compare(table, STANDARD)) == {"A": ("2024-01", 5), "CCC": ("", 12)}
    command("monitor", deployment(tmp_path / "d", images), "--out", tmp_path / "out")
    shown = page(tmp_path / "out")
    assert (
        "never tested for drift, so they can have no such alert: CCC (visits: 12)." in shown.find("p", "caution").text
    )
    assert "A (5 after 2024-01)" in shown.text


def test_one_wrong_date_ends_no_alert():
    months = [
        visits(month, device=name, features=3 * (month > 2 and name == "BB"))
        for month in range(1, 5)
        for name in ("A", "BB")
    ]
    found = {alert for alert in alerts(*months) if alert[0] == "BB"}
    assert found and all(alert[-1] for alert in found) and found <= alerts(*months, visits(10, 1))
    assert not any(alert[-1] for alert in alerts(*months, visits(10)) if alert[0] == "BB")  # That camera is gone.


def test_a_new_model_or_threshold_is_marked_and_is_no_drift(command, tmp_path, capsys):
    lower, new = MODEL._replace(threshold=0.1), MODEL._replace(version="2")
    folder = deployment(tmp_path / "d", [*visits(1), *visits(2), *visits(3, features=3)])
    add(folder, [*visits(4, features=3), *visits(5, features=3)], lower)

    def monitor():
        command("monitor", folder, "--out", tmp_path / "out")
        rows = pd.read_csv(tmp_path / "out" / "alerts.csv")
        return set(rows[["measure", "since", "until", "is_current"]].itertuples(index=False, name=None))

    assert monitor() == {("features", "2024-03", "2024-05", True)}
    add(
        folder,
        [image for month in (6, 7) for image in visits(month, score=2, features=-3)],
        new._replace(reference=None),
    )
    assert monitor() == {("features", "2024-03", "2024-05", False)}
    assert "From 2024-06-01 the model is m 2, at the threshold 0.5." in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "out" / "models.csv")["visits"].tolist() == [240, 160, 160]
    assert len(pd.read_csv(tmp_path / "out" / "months.csv").query("device == 'A'")) == 7
    assert len(page(tmp_path / "out").find(id="models").find_all("tr")) == 4


def test_an_old_visit_that_the_new_model_answers_does_not_date_the_change(command, tmp_path, capsys):
    folder = deployment(tmp_path / "d", [*visits(2, 5), *visits(3, 5)])
    add(folder, [*visits(1, 1), *visits(4, 5)], MODEL._replace(version="2"))
    command("monitor", folder, "--out", tmp_path / "out")
    assert "From 2024-04-01 the model is m 2," in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "out" / "models.csv")["first_date"].tolist() == ["2024-02-01", "2024-04-01"]


@pytest.mark.parametrize(
    ("times", "later"), [(("1500", "0900"), "1.9"), (("0900", "1500"), "1.1"), (("1500", ""), "1.1")]
)
def test_a_diagnosis_is_about_the_later_of_two_visits_on_one_day(times, later):
    first = visits(1, 1)[0]._replace(patient="p")
    images = [
        first._replace(study=study, header=json.dumps({"StudyTime": time}))
        for study, time in zip(("1.9", "1.1"), times, strict=True)
    ]
    table = table_of(images).query("device == ''").reset_index(drop=True)
    diagnoses = Table.from_frame(pd.DataFrame({"patient": ["p"], "date": "2024-02-01"}))
    ((found,),), _ = match(diagnoses, table, MonitorOptions(diagnoses="d.csv"))
    assert table["studies"][found] == [later]


def test_which_visit_a_diagnosis_is_about():
    known = [("p", "", "2023-01-05"), ("p", "", "2024-01-05"), ("q", "", "2024-01-06")]
    known += [("twice", "North", "2024-01-07"), ("twice", "South", "2024-01-08")]
    images = [
        visits(1, 1)[0]._replace(study=f"1.{i}", patient=patient, known_by=issuer, date=day)
        for i, (patient, issuer, day) in enumerate(known)
    ]
    table = table_of(images).query("device == ''").reset_index(drop=True)

    def matched(flags=(), **columns):
        options = MonitorOptions(diagnoses="d.csv", **dict(flags))
        return match(Table.from_frame(pd.DataFrame({"patient": ["p", "q"]} | columns)), table, options)[0]

    days = ["2024/1/11", "0001-01-01"]
    for name in ("date", "Diagnosis date", "seen"):
        assert matched(**{name: days, "birth_date": "1950-01-01", "validated": "yes"}) == [[1], []]
    with pytest.raises(InputError, match="several columns of dates: 'seen'"):
        matched(seen=days, treated=days)
    assert matched({"date": "seen", "within": 10**9}, seen=["20230201", "2024.1.6"], treated=days) == [[0], [2]]
    assert matched(patient=["P", "Q"], seen=["Jan 6, 2023", "Jan 6, 2024"]) == [[0], [2]]
    assert matched({"date": "none"}, seen=days) == [[0, 1], [2]]
    assert matched(study_uid=["1.0", ""], date=["", "2024-01-06 09:30:00"]) == [[0], [2]]
    assert matched(patient=["twice"] * 2, visit_key=["", table["key"][3]], date="2024-02-01") == [[3, 4], [3]]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_folder_is_only_read_and_says_what_it_is_compared_with(version, command, tmp_path, capsys):
    with tarfile.open(Path(__file__).with_name("released") / "deployments" / f"format{version}.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")}
    command("monitor", tmp_path / "out", "--out", tmp_path / "report")
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")} == before
    said = capsys.readouterr().out
    assert "Nothing could be tested yet" in said and "2 visits with 3 images" in said and "has no reference" in said
    assert pd.read_csv(tmp_path / "report" / "months.csv")["retake_rate"].tolist() == [0.5, 0.5]


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    """A deployment, and its visits with a diagnosis that the scores no longer predict in men after March."""
    images, rng = [*visits(2, 150, poor=0.05), *visits(5, 150, poor=0.05)], np.random.default_rng(0)
    rows = pd.DataFrame(images).groupby("patient", as_index=False)
    rows = rows.agg(
        study_uid=("study", "first"), day=("date", "first"), p=("probability", "max"), eyes=("probability", "count")
    )
    rows["sex"] = rng.choice(["F", "M"], len(rows))
    is_lost = (rows["sex"] == "M") & (rows["day"] > "2024-04")
    rows["grade"] = 2 * (rng.random(len(rows)) < np.where(is_lost, 0.4, rows["p"].fillna(0.4) ** 2 * 2))
    return deployment(tmp_path_factory.mktemp("diagnosed") / "d", images), rows


def test_the_audit_over_time_agrees_with_scikit_learn(diagnosed, command, tmp_path):
    folder, rows = diagnosed
    pd.concat([rows, rows.assign(grade=0)])[["study_uid", "sex", "grade"]].to_csv(
        tmp_path / "d.csv", sep=";", index=False
    )
    flags = "--label", "grade", "--positive", "2", "--groups", "sex", "--replicates", 50
    command("monitor", folder, "--out", tmp_path / "out", "--diagnoses", tmp_path / "d.csv", *flags)
    table = pd.read_csv(tmp_path / "out" / "audit_over_time.csv").set_index(["period", "group", "metric"])["value"]
    for (is_later, sex), own in rows.groupby([rows["day"] > "2024-04", "sex"]):
        found, label = table[f"2024-Q{1 + is_later}"][sex], own["grade"] > 0
        is_retake = (own["eyes"] < 2) & ~(own["p"] >= 0.5)
        assert found["auc"] == pytest.approx(roc_auc_score(label[~is_retake], own["p"][~is_retake]))
        assert found["sensitivity"] == pytest.approx(recall_score(label, is_retake | (own["p"] >= 0.5)))
    shown, is_referred = page(tmp_path / "out"), (rows["eyes"] < 2) | (rows["p"] >= 0.5)
    assert len(shown.find_all("svg")) == 4 and omits(shown.text, "biased")
    assert shown.select(".tile b")[1].text == f"{recall_score(rows['grade'] > 0, is_referred):.0%}"
    opening = shown.find(id="verdict").text  # No drift shows this fall, but the diagnoses do.
    assert (
        "No alert up to May 2024" in opening and "where sex is M" in opening and "where quarter is 2024-Q2" in opening
    )


def test_diagnoses_by_patient_judge_the_visit_before_them_and_a_selected_sample_is_named(
    diagnosed, command, tmp_path, capsys
):
    folder, rows = diagnosed
    rows = rows[(rows["p"] > 0.5) | (rows.index % 3 == 0)].rename(columns={"patient": "MRN"}).drop(columns="study_uid")
    rows = rows.assign(label=rows["grade"] // 2, date="2024-04-15")

    def monitor(table):
        table.to_csv(tmp_path / "d.csv", index=False)
        command("monitor", folder, "--out", tmp_path / "out", "--diagnoses", tmp_path / "d.csv", "--replicates", 20)

    monitor(rows)
    said, early = capsys.readouterr().out, (rows["day"] < "2024-04").sum()
    assert f"{early} of 300 visits have" in said and f"match no visit: {len(rows) - early}" in said and "biased" in said
    for date in ("15 Apr 2024", "15/04/2024", "4/15/2024"):
        monitor(rows.assign(date=date))
        assert capsys.readouterr().out == said
    for table, message in (
        (rows.assign(date="01/02/2024"), "could be 2024-02-01 or 2024-01-02"),
        (rows.assign(MRN=rows["MRN"].astype(int)), "leading zeros"),
        (rows.drop(columns="MRN"), "--patient"),
    ):
        with pytest.raises(SystemExit, match=message):
            monitor(table)


def test_a_models_own_validation_images_do_not_differ_from_its_reference(tiny, exported, command, tmp_path):
    from test_referrals import deploy, photograph  # It skips without MONAI Deploy.

    from fas_monai.deploy.model import ExportedModel

    assert json.loads((exported / "run.json").read_text())["reference"] is None  # It has 12 validation patients.
    rows, folder = pd.read_csv(tiny["manifest"], dtype=str), tiny["manifest"].parent
    rows["split"] = [("val", "val", "val", "train", "test")[i // 2 % 5] for i in rows.index]
    rows.to_csv(tmp_path / "m.csv", index=False)
    run_config("train", output_dir=tmp_path / "run", **tiny | {"manifest": tmp_path / "m.csv", "dataset_dir": folder})
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    model = ExportedModel(tmp_path / "model")
    assert model.reference["features"]["n"] == 36 and np.size(model.reference["features"]["covariance"]) == 256
    for i, row in rows.query("split == 'val'").iterrows():
        photograph(tmp_path, np.load(folder / row["image"]), row["patient"], "LR"[i % 2], is_retaken=False)
    deploy(tmp_path, model)
    command("monitor", tmp_path / "out", "--out", tmp_path / "report")
    month = pd.read_csv(tmp_path / "report" / "months.csv").iloc[0]
    assert month[["visits", "scores_from_reference", "features_from_reference"]].tolist() == pytest.approx(
        [36, 0, 0], abs=1e-3
    )
    with transaction(tmp_path / "out" / LEDGER) as ledger:
        features = [np.frombuffer(image.features, "<f4") for image in ledger.images()]
    assert np.mean(features, axis=0) == pytest.approx(model.reference["features"]["mean"], abs=1e-4)
