"""An explanation's forest plots."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fas_monai.audit.subsets import Measured
from fas_monai.audit.wording import NAMES, ends, number
from fas_monai.core.forest import Panel, Point, Row, forest
from fas_monai.workflows.explain.diagnosis import Diagnosis
from fas_monai.workflows.explain.evidence import CauseTest

_SHARES = (-0.5, 1.5)  # A part of a small gap can have an interval of many times the gap.


def _share(test: CauseTest, gap: float) -> Point:
    value, low, high = test.shares_of(gap)
    text = test.result if np.isnan(value) else f"{value:z.0%}, {test.result}"
    value, low, high = np.clip([value, low, high], *_SHARES).tolist()
    fits = test.result == "fits"
    return Point(value, low, high, text, hollow=test.result == "cannot tell", marked=fits, muted=not fits)


def causes_forest(diagnoses: Sequence[Diagnosis], most_rows: int) -> str | None:
    """The share of each gap that each cause closes, for the first gap and as many more as fit."""
    rows: list[Row] = []
    for diagnosis in diagnoses:
        question = diagnosis.question
        tests = [test for test in diagnosis.tests if test.cause != "chance" and test.result != "not tested"]
        if rows and len(rows) + len(tests) >= most_rows:
            break
        rows.append(Row(f"{NAMES[question.metric]} for {question.worse}"))
        rows += [Row(test.title, [_share(test, question.gap)]) for test in tests]
    panel = Panel("Share of the gap that the cause explains", 0, "{:.0%}", _SHARES)
    return forest(rows, [panel]) if any(row.cells for row in rows) else None


def adjusted_forest(measured: Measured, adjusted: pd.DataFrame) -> str | None:
    """Each group's AUC as it is, and at everyone's mix of each factor."""

    def row(label: str, value: float, low: float, high: float, muted: bool = False) -> Row:
        text = f"{number(value)} ({ends(low, high)})".removesuffix(" ()")
        return Row(label, [Point(value, low, high, text, muted=muted)])

    rows = []
    for breakdown in measured.breakdowns:
        for group in breakdown.having("auc"):
            auc = group.figures["auc"].estimate
            rows += [Row(f"{breakdown.name}: {group.name}"), row("as it is", auc.value, auc.low, auc.high, muted=True)]
            mixes = adjusted[(adjusted["attribute"] == breakdown.name) & (adjusted["group"] == group.name)]
            rows += [row(f"by {mix.factor}", mix.adjusted_auc, mix.ci_low, mix.ci_high) for mix in mixes.itertuples()]
    panel = Panel("AUC", measured.everyone.figures["auc"].estimate.value)
    return forest(rows, [panel]) if rows and len(adjusted) else None
