"""The last lines of an audit's verdict: what to do next."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from fas_monai.audit.cohort import Origin
from fas_monai.audit.figures import cases_needed
from fas_monai.audit.findings import may_be_chance
from fas_monai.audit.gaps import Gap
from fas_monai.audit.options import AuditOptions
from fas_monai.audit.subsets import Measured
from fas_monai.audit.verdict import where
from fas_monai.audit.wording import WHAT_NEXT, Conclusion

_MOST_STEPS = 2
_EXAMPLE_FLOOR = 0.85  # It only prompts advice, and is in no verdict.


def _step(text: str, command: str = "") -> Conclusion:
    return Conclusion("fact", "", text, heading=WHAT_NEXT, command=command)


def as_typed(folder: Path) -> str:
    """The folder for a command line: relative, if it lies below the working one, and quoted."""
    folder, here = folder.resolve(), Path.cwd().resolve()
    return shlex.quote(str(folder.relative_to(here) if folder.is_relative_to(here) else folder))


def _command(name: str, run: Path | None, out: str, *flags: str) -> str:
    """The whole command for a run. For a table, the flags to add to the user's own."""
    return f"fas-monai {name} {as_typed(run)} {shlex.join(flags)} --out {out}" if run else shlex.join(flags)


def _for_a_gap(gap: Gap, options: AuditOptions, run: Path | None) -> Conclusion:
    if run:
        text = "Test the possible causes of the gaps, and see the images that the model gets wrong:"
        return _step(text, _command("explain", run, "explanation", "--groups", ",".join(options.groups)))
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
        yield _for_a_gap(shown[0], options, origin.run)
    misses_many = not measured.model.decides or everyone.figures["sensitivity"].estimate.high < _EXAMPLE_FLOOR
    if options.sensitivity is None and (misses_many or any(gap.metric == "sensitivity" for gap in shown)):
        aim = "If it misses too many cases, find" if measured.model.decides else "Find"
        who = "every group" if measured.breakdowns else "the model"
        text = f"{aim} the threshold at which {who} reaches the sensitivity that you need. Audit again with, say:"
        yield _step(text, _command("audit", origin.run, "floor", "--sensitivity", str(_EXAMPLE_FLOOR)))
    if not measured.breakdowns:
        text = "Compare groups of patients. Audit again with your own columns, such as:"
        yield _step(text, _command("audit", origin.run, "by_group", "--groups", "sex,age:60"))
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
