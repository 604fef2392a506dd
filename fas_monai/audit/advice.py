"""The last lines of an audit's verdict: what to do next."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from fas_monai.audit.cohort import Origin
from fas_monai.audit.figures import cases_needed
from fas_monai.audit.findings import may_be_chance
from fas_monai.audit.gaps import Gap
from fas_monai.audit.options import AuditOptions, Options
from fas_monai.audit.subsets import Measured
from fas_monai.audit.verdict import where
from fas_monai.audit.wording import WHAT_NEXT, Conclusion
from fas_monai.stats.floor import patients_needed

_MOST_STEPS = 2
_NOT_REPEATED = {"title", "replicates"}
_OF_THE_UNIT = {"unit", "eye", "fields", "worse_eye"}
_EXAMPLE_FLOOR = 0.85  # It only prompts advice, and is in no verdict.


def _step(text: str, command: str = "") -> Conclusion:
    return Conclusion("fact", "", text, heading=WHAT_NEXT, command=command)


def as_typed(folder: Path) -> str:
    """The folder for a command line: relative, if it lies below the working one, and quoted."""
    folder, here = folder.resolve(), Path.cwd().resolve()
    return shlex.quote(str(folder.relative_to(here) if folder.is_relative_to(here) else folder))


def _as_flags(values: dict[str, Any]) -> str:
    words = []
    for name, value in values.items():
        if value != []:
            typed = ",".join(value) if isinstance(value, list) else str(value)
            words += [f"--{name}={typed}"] if typed.startswith("-") else [f"--{name}", typed]
    return shlex.join(words)


def advised_command(name: str, origin: Origin, out: str, **flags: Any) -> str:
    """The whole command for a run, on the same cases as this audit. For a table, the flags to add to the user's own."""
    if not origin.run:
        return _as_flags(flags)
    takes = (AuditOptions if name == "audit" else Options).model_fields.keys() - _NOT_REPEATED
    kept = {flag: value for flag, value in origin.overrides.items() if flag in takes}
    return " ".join(filter(None, ["fas-monai", name, as_typed(origin.run), _as_flags(kept | flags), "--out", out]))


def _for_a_gap(gap: Gap, options: AuditOptions, origin: Origin) -> Conclusion:
    if origin.run:
        text = "Test the possible causes of the gaps, and see the images that the model gets wrong:"
        flags: dict[str, Any] = {"groups": options.groups}
        if options.unit != "image":  # Only then does `explain` look at the images.
            kept = {name: value for name, value in origin.overrides.items() if name not in _OF_THE_UNIT}
            origin, flags = replace(origin, overrides=kept), flags | {"unit": "image"}
        return _step(text, advised_command("explain", origin, "explanation", **flags))
    return _step(
        f"Review the errors {where(gap)}: their labels, image quality and severity. "
        "To test such causes, give the same predictions and columns to `fas-monai explain`."
    )


def _steps(
    measured: Measured, shown: Sequence[Gap], is_open: bool, options: AuditOptions, origin: Origin
) -> Iterator[Conclusion]:
    everyone, may_leak = measured.everyone, bool(origin.leakage and origin.leakage.cautions)
    if may_be_chance(everyone):
        yield _step("Do not use this model yet. Check the labels and the scores, and train and test on more patients.")
        return
    if may_leak:
        yield _step("Before you trust these results, evaluate the model on consecutive patients of another site.")
    if shown:
        yield _for_a_gap(shown[0], options, origin)
    misses_many = not measured.model.decides or everyone.figures["sensitivity"].estimate.high < _EXAMPLE_FLOOR
    flags_most = measured.model.decides and everyone.figures["specificity"].estimate.high < 0.5
    if options.sensitivity is None and (misses_many or flags_most or any(gap.metric == "sensitivity" for gap in shown)):
        fault = "raises too many false alarms" if flags_most else "misses too many cases"
        aim = f"If it {fault}, find" if measured.model.decides else "Find"
        who = "every group" if measured.breakdowns else "the model"
        text = f"{aim} the threshold at which {who} reaches the sensitivity that you need. Audit again with, say:"
        fewest = patients_needed(_EXAMPLE_FLOOR)
        if measured.model.decides and (found := everyone.figures["sensitivity"].cases) < fewest:
            yield _step(
                f"If it {fault}, collect more patients before you choose another threshold. To guarantee a sensitivity "
                f"of {_EXAMPLE_FLOOR:.0%}, {who} needs {fewest} positive patients or more. The test has {found}."
            )
        else:
            yield _step(text, advised_command("audit", origin, "floor", sensitivity=_EXAMPLE_FLOOR))
    if not measured.breakdowns:
        text = "Compare groups of patients. Audit again with your own columns, such as:"
        yield _step(text, advised_command("audit", origin, "by_group", groups="sex,age:60"))
    if is_open:
        needed = cases_needed(everyone, everyone, options.margin)
        text = f" To see an AUC gap of {options.margin:g}, a group needs about {needed:,} positive patients."
        is_short = any(group.positives < needed for breakdown in measured.breakdowns for group in breakdown.groups)
        yield _step("Test on more patients before you call the model fair." + text * is_short)
    if not may_leak:
        yield _step("Before the model is used at a new site, evaluate it on that site's own patients.")


def next_steps(
    measured: Measured, shown: Sequence[Gap], is_open: bool, options: AuditOptions, origin: Origin
) -> list[Conclusion]:
    """The most urgent steps. `shown` are the gaps, from the gravest. With `is_open`, some could not be judged."""
    return list(islice(_steps(measured, shown, is_open, options, origin), _MOST_STEPS))
