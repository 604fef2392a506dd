"""One report on several views of a table, with kappa and the confusion matrix."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import accuracy_score, cohen_kappa_score, confusion_matrix, roc_auc_score

from fas_monai import InputError, audit_predictions
from fas_monai.audit.views import ClassColumns, View, audit_views
from fas_monai.core.report_files import AUDIT_FILES
from fas_monai.core.written import WrittenFiles

SHARED = {"groups": "race", "replicates": 200}
GRADES = ClassColumns("grade", "predicted", list("01234"), ordered=True)
VIEWS = [
    View("referable", "Referable <b>DR</b>", "p2", "grade", list("234"), list("01"), 0.5),
    View("threatening", "Vision-threatening DR", "p3", "grade", list("34"), list("012"), "cut"),
]


@pytest.fixture
def graded(predictions):
    rng = np.random.default_rng(1)
    grade = rng.choice(5, 600, p=[0.4, 0.2, 0.2, 0.1, 0.1]).repeat(2)
    seen = grade + rng.normal(size=600).repeat(2) * np.where(predictions.race == "b", 2, 0.6) + rng.normal(0, 0.3, 1200)
    columns = {"p2": expit(seen - 1.5), "p3": expit(seen - 2.5), "predicted": seen.round().clip(0, 4)}
    return predictions.assign(grade=grade, cut=0.4, **columns)


def part(report, view):
    return report.metrics[report.metrics.view == view].drop(columns="view").reset_index(drop=True)


def test_one_view_is_a_plain_audit(predictions, tmp_path):
    audit_views(predictions, [View("x", "X", "score", "label", threshold=0.4)], **SHARED).save(tmp_path / "a")
    audit_predictions(predictions, score="score", label="label", threshold=0.4, finding="X", **SHARED).save(
        tmp_path / "b"
    )
    a, b = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b


def test_each_view_has_its_own_audit_and_the_page_holds_them_all(graded, tmp_path, browser):
    graded.assign(note="SYNTHETIC").to_csv(tmp_path / "p.csv", index=False)
    alone = audit_predictions(tmp_path / "p.csv", score="p3", label="grade", positive="3,4", threshold=0.4, **SHARED)
    alone.save(tmp_path)
    report = audit_views(tmp_path / "p.csv", VIEWS, GRADES, **SHARED).with_notes(["A note."], ["A caution."])
    pd.testing.assert_frame_equal(part(report, "threatening"), alone.metrics, check_dtype=False)
    assert report.verdict[2].startswith("More missed cases where race is b: sensitivity")
    assert report.metrics.note.str.contains("SYNTHETIC").all() and "Caution: A caution." in str(report)
    visit = browser(report.save(tmp_path), "--dump-dom")
    assert {name for name in AUDIT_FILES if name in WrittenFiles(tmp_path, "report")} == {"report.html", "metrics.csv"}
    assert (tmp_path / "metrics.csv").read_text().startswith("view,attribute,group,metric,value,")
    assert re.findall("<h1>(.*)</h1>", visit.stdout)[1:] == ["Referable &lt;b&gt;DR&lt;/b&gt;", VIEWS[1].title]
    assert visit.stdout.count("<h2>Methods</h2>") == visit.stdout.count('id="verdict"') == 1
    assert "CONSOLE" not in visit.stderr and "<b>DR" not in visit.stdout and "A note." in visit.stdout
    assert not re.search(r"\b(nan|None)\b", re.sub("<[^>]*>", " ", visit.stdout))


@pytest.mark.parametrize("ordered", [True, False])
def test_kappa_and_the_confusion_matrix_match_scikit_learn(graded, ordered):
    graded = graded[(graded.race != "c") | ((graded.grade != 1) & (graded.predicted != 1))].astype({"grade": object})
    graded.loc[graded.index[:5], "grade"] = ["", "NA", "ungradable", None, ""]
    withheld = graded.index % 17 == 0
    graded = graded.assign(status=np.where(withheld, "ungradable", "ok"))
    graded.loc[withheld, ["p2", "p3"]] = np.nan
    graded["predicted"] = graded.predicted.mask(withheld)
    report = audit_views(graded, VIEWS, ClassColumns("grade", "predicted", list("01234"), ordered), **SHARED)
    table = part(report, "grades" if ordered else "classes").set_index(["group", "metric"]).sort_index()
    counted = graded[5:].query("status == 'ok'").astype({"grade": int, "predicted": int})
    for group, rows in (("", counted), *counted.groupby("race")):
        pair, labels = (rows.grade, rows.predicted), list(range(5))
        kappa = cohen_kappa_score(*pair, labels=labels, weights="quadratic" if ordered else None)
        assert table.value[group, "quadratic_kappa" if ordered else "kappa"] == pytest.approx(kappa)
        assert table.value[group, "accuracy"] == pytest.approx(accuracy_score(*pair))
        counts = [[table.value[group, f"confusion:{i}:{j}"] for j in labels] for i in labels]
        assert counts == confusion_matrix(*pair, labels=labels).tolist()


def test_kappas_interval_is_that_of_a_bootstrap_of_patients(graded):
    rng, pairs = np.random.default_rng(1), graded[["grade", "predicted"]].to_numpy().reshape(600, 2, 2)
    drawn = (pairs[rng.integers(600, size=600)].reshape(-1, 2).T for _ in range(400))
    kappas = [cohen_kappa_score(*pair, weights="quadratic") for pair in drawn]
    reports = (audit_views(rows, VIEWS[:1], GRADES, groups=[], replicates=1000) for rows in (graded, graded[::-1]))
    row, reversed_row = (part(report, "grades").iloc[0] for report in reports)
    assert row.se == pytest.approx(np.std(kappas), rel=0.12) == reversed_row.se
    assert [row.ci_low, row.ci_high] == pytest.approx(np.quantile(kappas, [0.025, 0.975]), abs=0.01)


def test_a_finding_may_lack_labels_or_cases(graded, tmp_path):
    rows = graded.assign(glaucoma=graded.label.mask(graded.index < 100), rare=0)
    views = [View("G", "Glaucoma", "score", "glaucoma"), View("R", "A rare finding", "score", "rare")]
    report = audit_views(rows, views, **SHARED)
    auc = part(report, "G").iloc[0]
    assert (auc.value, auc.n) == (pytest.approx(roc_auc_score(graded.label[100:], graded.score[100:])), 1100)
    assert "only one class in A rare finding" in str(report)
    assert "<div>100 images without a label" in report.save(tmp_path).read_text(encoding="utf-8")
    with pytest.raises(InputError, match="needs both classes"):
        audit_views(rows, views[1:], **SHARED)
    with pytest.raises(InputError, match="row 2: predicted is '7', not one of 0, 1"):
        audit_views(graded.assign(predicted=graded.predicted.mask(graded.index == 2, 7)), VIEWS, GRADES, **SHARED)


def test_the_verdict_allows_for_the_number_of_views():
    """With no true gap, some of 30 independent findings show one on their own."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"race": ["a", "b"] * 200, "label": [0, 0, 1, 1] * 100})
    rows = rows.assign(**{f"s{i}": rows.label + rng.normal(size=400) for i in range(30)})
    report = audit_views(rows, [View(f"s{i}", f"S{i}", f"s{i}", "label", threshold=0.5) for i in range(30)], **SHARED)
    assert any(
        "where race is" in audit.verdict[2] and "a gap of" in audit.verdict[2] for audit in report.audits.values()
    )
    assert report.verdict[2].startswith("No gap was found, allowing for 30 findings")
    assert report.verdict[3].startswith("May be chance among this many findings")


def test_the_deciding_views_floor_is_in_the_verdict(graded, tmp_path):
    report = audit_views(graded, VIEWS, sensitivity=0.85, unit="patient", **SHARED)
    assert report.verdict[-1].startswith("Sensitivity 0.85 for Referable <b>DR</b>: every group reaches it")
    assert report.save(tmp_path).read_text(encoding="utf-8").count("<h2>Operating points") == 2
