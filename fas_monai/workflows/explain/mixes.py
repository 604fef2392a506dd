"""Case mix and image quality: does the gap close when both groups have everyone's mix of a factor?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from fas_monai.audit.subsets import Measured
from fas_monai.stats.intervals import Estimate, make_draws
from fas_monai.stats.power import auc_variance, patients_by_class
from fas_monai.stats.roc import observed
from fas_monai.tables.attributes import Attribute
from fas_monai.workflows.explain.evidence import Cause, CauseTest, Evidence, Question
from fas_monai.workflows.explain.factors import names_quality
from fas_monai.workflows.explain.weighted import CLASSES, Mix, difference, metric_of

COLUMNS = ["attribute", "group", "factor", "auc", "adjusted_auc", "ci_low", "ci_high", "note"]
QUALITY = "measured quality"
_BANDS = 5
_LEAST_SHARED = 0.5  # The share of each group's rows that must lie in levels that both groups have.
_LEAST_COVERED = 0.8  # The share of everyone's rows that must lie in levels that the group has.
_NO_OVERLAP_AUC = 0.85  # If quality tells two groups apart with this AUC, they hardly overlap in it.


def quality_bands(evidence: Evidence) -> Attribute:
    """Image quality as a factor: one level for ungradable images, and the quintiles of the measure if there is one."""
    gradable, codes = evidence.cases.ranked, np.zeros(len(evidence.score), int)
    if evidence.quality is None:
        return Attribute(codes + gradable, ["ungradable", "gradable"], "gradability")
    edges = np.quantile(evidence.quality[gradable], np.arange(1, _BANDS) / _BANDS)
    codes[gradable] = 1 + np.searchsorted(edges, evidence.quality[gradable])
    return Attribute(codes, ["ungradable", *(f"fifth {i + 1}" for i in range(_BANDS))], QUALITY)


def _at_one_mix(evidence: Evidence, question: Question, factor: Attribute, cause: Cause) -> CauseTest:
    metric, label = question.metric, evidence.cases.label
    mix = Mix(factor.codes, label, np.flatnonzero(evidence.cases.ranked | (metric != "auc")))
    cells = mix.cells_in(*question.rows)
    shared = min(mix.covered(cells, rows, CLASSES[metric]) for rows in question.rows)
    if shared < _LEAST_SHARED:
        text = f"The two groups have too few levels of {factor.name} in common to be compared at one mix."
        return CauseTest(cause, "cannot tell", text, factor.name)
    worse, better = (metric_of(metric, evidence.score, label, rows, evidence.threshold) for rows in question.rows)
    adjusted = difference(
        mix.standardised(better, question.rows[1], cells), mix.standardised(worse, question.rows[0], cells)
    )
    closed = question.draws - evidence.resample(adjusted)
    among = "" if shared == 1 else ", over the levels that both have,"
    return question.judge(cause, f"Giving both groups everyone's mix of {factor.name}{among}", closed, factor.name)


def case_mix(evidence: Evidence, question: Question) -> Iterator[CauseTest]:
    factors = [factor for factor in evidence.factors if factor.name != question.attribute]
    for factor in factors:
        cause: Cause = "image quality" if names_quality(factor.name) else "case mix"
        yield _at_one_mix(evidence, question, factor, cause)
    if not factors:
        yield CauseTest("case mix", "not tested", "Name a column, such as the grade, with --by.")


def image_quality(evidence: Evidence, question: Question) -> CauseTest:
    """Quality fits only if the worse group has the poorer images, judged on negatives since lesions add detail."""
    gradable, measure = evidence.cases.ranked, evidence.quality
    if measure is None and (question.metric == "auc" or gradable.all()):
        return CauseTest(
            "image quality", "not tested", "It needs a run's folder, and a kind of image whose quality is measured."
        )
    test = replace(_at_one_mix(evidence, question, quality_bands(evidence), "image quality"), factor="")
    rows, is_better = np.concatenate(question.rows), np.isin(np.arange(len(gradable)), question.rows[1])
    quality = np.where(gradable, 0 if measure is None else measure, -np.inf)
    poorer = float(observed(quality, is_better, rows[evidence.cases.label[rows] == 0]).auc()[0])
    if measure is None:
        text = f"{question.worse} has {'more' if poorer > 0.5 else 'no more'} ungradable negative images."
    else:
        text = f"A negative image of {question.worse} is poorer than one of {question.better} in {poorer:.0%} of pairs."
    if poorer <= 0.5:
        return CauseTest("image quality", "does not fit", text)
    if poorer >= _NO_OVERLAP_AUC and test.result == "cannot tell":
        apart = "With so little overlap, quality cannot be told from anything else that differs between them."
        return CauseTest("image quality", "fits", f"{text} {apart}")
    return replace(test, text=f"{text} {test.text}")


def adjusted_aucs(evidence: Evidence, measured: Measured) -> pd.DataFrame:
    """Each group's AUC at everyone's mix of each factor, within each class."""
    label, patient, rows = evidence.cases.label, evidence.cases.patient, []
    rng = np.random.default_rng([evidence.seed, 1])
    factors = [*evidence.factors, *([] if evidence.quality is None else [quality_bands(evidence)])]
    for breakdown in measured.breakdowns:
        for factor in (factor for factor in factors if factor.name != breakdown.name):
            mix = Mix(factor.codes, label, measured.everyone.ranked)
            for group in breakdown.groups:
                cells, found = mix.cells_in(group.ranked), Estimate()
                covered = mix.covered(cells, mix.everyone)
                note = f"it has the levels of only {min(covered, 0.99):.0%} of everyone in one class" * (covered < 1)
                if group.lacks or covered < _LEAST_COVERED:
                    note = f"undefined: no {group.lacks} cases" if group.lacks else f"undefined: {note}"
                else:
                    auc = metric_of("auc", evidence.score, label, group.ranked)
                    negative, positive = patients_by_class(label[group.ranked], patient[group.ranked])
                    values = evidence.resample(mix.standardised(auc, group.ranked, cells))
                    found = make_draws(values, min(negative, positive), auc_variance(positive, negative), rng).estimate
                raw = group.figures["auc"].estimate.value
                rows.append((breakdown.name, group.name, factor.name, raw, found.value, found.low, found.high, note))
    return pd.DataFrame(rows, columns=COLUMNS)
