"""The first screen of a report on several findings, grades or classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from fas_monai.audit.advice import next_steps
from fas_monai.audit.classes import ClassReport
from fas_monai.audit.cohort import Origin
from fas_monai.audit.gaps import Gap
from fas_monai.audit.group_plots import group_rows, metrics_forest, plotted_metrics, row_of
from fas_monai.audit.options import AuditOptions
from fas_monai.audit.single import Audit
from fas_monai.audit.verdict import NO_GROUPS, by_metric, clearest_first, gap_found, how_good, looks_worse, no_gap_found
from fas_monai.audit.wording import FOR_WHOM, HOW_GOOD, Conclusion, brief, number
from fas_monai.core.errors import listing
from fas_monai.core.forest import Row
from fas_monai.stats.intervals import Estimate

_MOST_NAMED, _MOST_GAPS, _LONGEST_LABEL = 4, 3, 32


@dataclass(frozen=True)
class Part:
    """A view's audit, with its gaps judged again at a level that allows for the number of views."""

    key: str
    title: str
    threshold: float | str | None
    audit: Audit
    gaps: list[Gap]

    def named(self, gaps: list[Gap]) -> str:
        return by_metric(gaps, len(self.audit.measured.breakdowns)) if gaps else ""

    def of_kind(self, kind: str) -> str:
        return self.named([gap for gap in self.gaps if gap.kind == kind])

    @property
    def auc(self) -> Estimate:
        return self.audit.measured.everyone.figures["auc"].estimate

    @property
    def shown(self) -> list[Gap]:
        return clearest_first(self.gaps, [breakdown.name for breakdown in self.audit.asked])

    @property
    def doubtful(self) -> str:
        """The gaps that its own audit shows, and that could be chance among this many views."""
        pairs = zip(self.gaps, (gap for row in self.audit.gaps for gap in row), strict=True)
        return self.named([gap for gap, alone in pairs if alone.kind == "shown" != gap.kind])


def _joined(phrases: Sequence[str]) -> str:
    return listing(phrases, _MOST_NAMED)


def views_how_good(parts: list[Part], classes: ClassReport | None, has_main: bool) -> Iterator[Conclusion]:
    def auc_of(part: Part) -> str:
        value, low, high = (brief("auc", end) for end in (part.auc.value, part.auc.low, part.auc.high))
        return f"{value} (95% CI {low} to {high}) for {part.title}"

    kappa = f" The {classes.columns.kappa} is {number(classes.everyone.kappa.value)}." if classes else ""
    yield Conclusion("fact", "Overall:", f"AUC {_joined(list(map(auc_of, parts)))}.{kappa}", heading=HOW_GOOD)
    deciding = [part for part in parts if part.audit.measured.model.decides]
    if has_main or not deciding:
        yield from how_good(parts[0].audit.measured, parts[0].title)
    else:
        weakest = min(deciding, key=lambda part: part.audit.measured.everyone.figures["sensitivity"].estimate.value)
        first, *others = how_good(weakest.audit.measured, weakest.title)
        yield from (replace(first, lead=f"Sensitivity is lowest for {weakest.title}."), *others)


def views_for_whom(
    parts: list[Part], lacking: list[str], margin: float, kinds: str, has_main: bool
) -> Iterator[Conclusion]:
    line = partial(Conclusion, heading=FOR_WHOM)
    with_gap = [part for part in parts if part.shown]
    unclear = [part.title for part in parts if part.of_kind("open")]
    if not parts[0].gaps:
        yield NO_GROUPS
    # The main finding's gaps come first, and then the gravest gap of each other view.
    ranked = [
        (rank, part, gaps)
        for part in with_gap
        for rank, gaps in enumerate(list(gaps) for _, gaps in groupby(part.shown, lambda gap: gap.metric))
    ]
    main = parts[0] if has_main else None
    ranked.sort(key=lambda entry: (entry[1] is not main, entry[0]))
    for _, part, gaps in ranked[:_MOST_GAPS]:
        yield gap_found(gaps[0], gaps[1:], "" if part is main else part.title)
    asked = [breakdown.name for breakdown in parts[0].audit.asked]
    if doubt := main and looks_worse(main.gaps, asked, margin):
        yield doubt[1]
    if others := list(dict.fromkeys(part.title for _, part, _ in ranked[_MOST_GAPS:])):
        yield line("shown", "More gaps", f"are in the next table, for {listing(others, 2)}.")
    if unclear and not with_gap and not doubt:
        yield no_gap_found(f", allowing for {len(parts)} {kinds}" * (len(parts) > 1))
    if not with_gap and (doubtful := [f"{part.title} ({part.doubtful})" for part in parts if part.doubtful]):
        yield line("open", f"May be chance among this many {kinds}:", f"{listing(doubtful, 2)}.")
    if clear := [part.title for part in parts if {gap.kind for gap in part.gaps} == {"bounded"}]:
        yield line("bounded", f"No gap over {margin:g}:", f"{_joined(clear)}.")
    if unclear:
        which = f"any of the {kinds}" if len(unclear) == len(parts) > 1 else _joined(unclear)
        yield line(
            "open", "Too few cases to tell:", f"{'further ' * bool(with_gap)}gaps are not ruled out for {which}."
        )
    if lacking:
        yield line("open", "Could not be judged:", f"only one class in {_joined(lacking)}.")


def focus_of(parts: list[Part]) -> Part:
    """The view whose groups the first screen plots: the first that has a gap, or else the first."""
    return next((part for part in parts if part.shown), parts[0])


def views_what_next(parts: list[Part], options: AuditOptions, origin: Origin, has_main: bool) -> Iterator[Conclusion]:
    focus, is_open = focus_of(parts), any(part.of_kind("open") for part in parts)
    # One rare finding at chance is a caution. The model as a whole is judged by its main finding, or by its best.
    judged = parts[0] if has_main else max(parts, key=lambda part: part.auc.low)
    run = origin.run if focus is parts[0] else None  # `explain` takes a run for its first view.
    options = options.model_copy(update={"finding": judged.title})
    yield from next_steps(judged.audit.measured, focus.shown, is_open, options, replace(origin, run=run))
    if floor := parts[0].audit.floor:
        yield replace(floor.verdict, lead=f"{floor.title} for {parts[0].title}:")


def views_forest(parts: list[Part]) -> tuple[str, int]:
    """Everyone for each view, and then the groups for one. Also returns the number of rows."""
    focus, metrics = focus_of(parts), plotted_metrics(*(part.audit.measured for part in parts))
    if max(len(part.title) for part in parts) <= _LONGEST_LABEL:
        rows = [row_of(part.title, part.audit.measured.everyone, metrics, bold=part is focus) for part in parts]
        rows += group_rows(focus.audit.asked, metrics, focus.gaps, f"{focus.title}, by {{}}")
    else:  # A heading has room for a long name.
        rows = []
        for part in parts:
            rows += [Row(part.title), row_of("Everyone", part.audit.measured.everyone, metrics)]
            rows += group_rows(focus.audit.asked, metrics, focus.gaps) if part is focus else []
    everyone = focus.audit.measured.everyone
    return metrics_forest(rows, metrics, everyone, everyone.noun), len(rows)
