"""From B-scans to the decision on their volume. One positive B-scan refers, and only enough of them clear."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import logit

from fas_monai.images.admission import Verdict
from fas_monai.runs.decisions.rule import DecisionRule
from fas_monai.runs.stacks import Stack, ranges
from fas_monai.runs.threshold_basis import TOO_FEW_B_SCANS

if TYPE_CHECKING:
    from fas_monai.runs.predictor import Result

_TOO_FEW = Verdict("ungradable", TOO_FEW_B_SCANS)


def _with_deciding(stack: Stack, rule: DecisionRule) -> Stack:
    """The deciding B-scan lies furthest above a limit, or nearest below one. With one output that is the highest."""
    scored, limits = stack.scored, rule.limits if rule.has_referral else np.array(rule.thresholds)
    logits = np.array([scan.logits for scan in scored])
    passing = np.flatnonzero((rule.task.probabilities(logits) >= limits).any(axis=1))
    margins = np.where(np.isfinite(limits), logits - logit(limits.clip(1e-12, 1 - 1e-12)), -np.inf).max(axis=1)
    positive = tuple(scored[index].number for index in passing)
    return replace(stack, deciding=scored[margins.argmax()], positive=positive)


def decided(result: "Result", rule: DecisionRule) -> "Result":
    """The result as this rule leaves it. Only those of a model of B-scans change.

    A volume of which too little was seen gets a result if it refers. An image with too few B-scans for the threshold
    keeps its result only if it refers.
    """
    if rule.chosen_on is None:
        return result
    stack, logits = result.stack, result.logits
    if stack and stack.scored:
        result, logits = result._replace(stack=_with_deciding(stack, rule)), stack.logits
    if logits is None:
        return result
    if rule.has_referral and rule.refers(logits[None])[0]:
        return result._replace(verdict=Verdict(), logits=logits)
    if result.logits is not None and rule.chosen_on.is_too_high_for(result.b_scan_count):
        return result._replace(verdict=_TOO_FEW, logits=None, features=None)
    return result


def stack_columns(results: Sequence["Result"]) -> dict[str, Any]:
    """What a table has for results that are `decided`. It has none of these columns if no image is a volume."""
    stacks = [result.stack for result in results]
    if not any(stacks):
        return {}
    deciding = [result.stack.deciding if result.stack and result.logits is not None else None for result in results]
    files = [
        scan.file.name.encode(errors="backslashreplace").decode() if scan and stack and stack.has_several_files else ""
        for scan, stack in zip(deciding, stacks, strict=True)
    ]
    return {
        "b_scan_count": pd.array([stack and len(stack.scans) for stack in stacks], "Int64"),
        "deciding_b_scan": pd.array([scan and scan.number for scan in deciding], "Int64"),
        "deciding_file": files,
        "deciding_frame": pd.array([scan and scan.frame for scan in deciding], "Int64"),
        "positive_b_scans": [ranges(stack.positive) if stack else "" for stack in stacks],
        "withheld_b_scans": [ranges(scan.number for scan in stack.withheld) if stack else "" for stack in stacks],
    }


def threshold_cautions(results: Sequence["Result"], rule: DecisionRule) -> list[str]:
    """For results that are `decided`: where the threshold met other images than those that it was chosen on."""
    if (basis := rule.chosen_on) is None:
        return []
    larger = sum(result.logits is not None and basis.is_too_low_for(result.b_scan_count) for result in results)
    uncleared = sum(result.verdict == _TOO_FEW for result in results)
    too_high = (
        f"{basis.sentence} It is too high for a single B-scan or a much smaller volume, so these can refer, and are "
        f"ungradable if they do not. Such images without a result, which no AUC counts: {uncleared:,}."
    )
    return [f"{basis.too_low} Such volumes: {larger:,}."] * bool(larger) + [too_high] * bool(uncleared)
