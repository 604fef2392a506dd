import html
import re
from xml.etree import ElementTree

import pandas as pd
import pytest

from fas_monai import audit_predictions, compare_predictions
from fas_monai.stats.metrics import METRICS

NAMES = {"a": "<b>x</b>", "b": "$x^$", "c": "=1+1"}
TITLE = "</title><script>document.write('ran')</script>"
COLUMNS = {"score": "score", "label": "label", "groups": "race,sex", "patient": "patient", "replicates": 100}


@pytest.fixture(params=["audit", "compare"])
def report(request, predictions, tmp_path):
    rows = predictions.replace({"race": NAMES, "sex": {"F": "_f", "M": "m\x07"}})
    if request.param == "audit":
        return audit_predictions(rows, threshold=0.4, title=TITLE, **COLUMNS).save(tmp_path / "out")
    return compare_predictions(rows, rows.eval("score = score + label / 50"), id="id", title=TITLE, **COLUMNS).save(
        tmp_path / "out"
    )


def test_in_a_browser_names_stay_text_and_nothing_is_fetched(report, browser):
    visit = browser(report, "--dump-dom")
    page = visit.stdout
    assert "CONSOLE" not in visit.stderr
    assert not re.search(r"<(script|img|iframe)\b|<b>x", page)
    assert not re.search(r'(href|src)="(?!#|data:)', page)
    for name in NAMES.values():
        assert f">{html.escape(name)}</th>" in page
        assert f"{html.escape(name)}</text>" in page
    assert re.findall("<h2>(.*)</h2>", page)[-1] == "Methods"
    assert not re.search(r"\b(nan|None)\b", re.sub("<[^>]*>", " ", page))


def test_it_prints(report, browser, tmp_path):
    browser(report, f"--print-to-pdf={tmp_path / 'report.pdf'}")
    assert 2 <= len(re.findall(rb"/Type /Page\b", (tmp_path / "report.pdf").read_bytes())) <= 12


def test_names_stay_text_in_the_plots_and_in_a_spreadsheet(report):
    plots = list(report.parent.glob("*.svg"))
    assert len(plots) == report.read_text("utf-8").count("<svg") > 0
    text = {plot.name: "|".join(ElementTree.parse(plot).getroot().itertext()) for plot in plots}
    for plot in {"group_auc.svg", "roc.svg", "calibration.svg", "differences.svg"} & set(text):
        assert all(name in text[plot] for name in [*NAMES.values(), "_f"])
    groups = pd.read_csv(next(report.parent.glob("*.csv")))["group"].dropna()
    assert "'=1+1" in set(groups)
    assert not groups.str.startswith("=").any()


def test_no_plot_is_left_from_an_earlier_report(predictions, tmp_path):
    audit_predictions(predictions, **COLUMNS).save(tmp_path)
    audit_predictions(predictions.eval("score = score * 9"), **COLUMNS | {"groups": []}).save(tmp_path)
    assert {plot.name for plot in tmp_path.glob("*.svg")} == {"roc.svg"}


def test_a_gap_is_named_after_its_metric():
    titles = {title for metric in METRICS.values() for title in metric.columns.values()}
    assert {"AUC gap", "Sensitivity gap", "Sensitivity gap at specificity 0.90"} <= titles
