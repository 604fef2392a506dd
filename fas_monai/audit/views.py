"""One report on several binary views of a table, such as referable and vision-threatening DR, or several findings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fas_monai.audit.account import Account
from fas_monai.audit.cases import OneClassError, Predictions, open_table, read_cases, rows_of_split
from fas_monai.audit.classes import ClassColumns, ClassReport, report_classes
from fas_monai.audit.folder import check_folder
from fas_monai.audit.gaps import Gap, find_gaps
from fas_monai.audit.options import AuditOptions
from fas_monai.audit.page import write_report
from fas_monai.audit.single import Audit, audit_cases, source_of, title_of
from fas_monai.audit.verdict import about_retakes, by_metric
from fas_monai.audit.wording import Conclusion, count, number, with_interval
from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.report_files import AUDIT_FILES, AUDIT_PLOTS
from fas_monai.tables.status import marked_synthetic

__all__ = ["ClassColumns", "View", "ViewsAudit", "audit_views"]

_MOST_NAMED = 4


@dataclass(frozen=True)
class View:
    """A question with a yes or a no for each row. `key` names it in `metrics.csv`, and `title` in the report.

    The other fields are the audit's options. A row whose label is empty is left out of this view.
    """

    key: str
    title: str
    score: str
    label: str
    positive: Sequence[str] = ()
    negative: Sequence[str] = ()
    threshold: float | str | None = None
    decision: str | None = None

    def options(self, shared: dict[str, Any]) -> AuditOptions:
        names = "score", "label", "positive", "negative", "threshold", "decision"
        return AuditOptions(**{"finding": self.title} | shared, **{name: getattr(self, name) for name in names})


@dataclass(frozen=True)
class _Part:
    """A view's audit, with its gaps judged again at a level that allows for the number of views."""

    view: View
    audit: Audit
    gaps: list[Gap]

    def named(self, gaps: list[Gap]) -> str:
        return by_metric(gaps, len(self.audit.measured.breakdowns)) if gaps else ""

    def of_kind(self, kind: str) -> str:
        return self.named([gap for gap in self.gaps if gap.kind == kind])

    @property
    def doubtful(self) -> str:
        """The gaps that its own audit shows, and that could be chance among this many views."""
        pairs = zip(self.gaps, (gap for row in self.audit.gaps for gap in row), strict=True)
        return self.named([gap for gap, alone in pairs if alone.kind == "shown" != gap.kind])


def _joined(phrases: list[str]) -> str:
    more = f", and {len(phrases) - _MOST_NAMED:,} more" if len(phrases) > _MOST_NAMED else ""
    return f"{', '.join(phrases[:_MOST_NAMED])}{more}"


def _verdict(
    parts: list[_Part], lacking: list[View], classes: ClassReport | None, margin: float
) -> Iterator[Conclusion]:
    aucs = [f"{number(p.audit.measured.everyone.figures['auc'].estimate.value)} for {p.view.title}" for p in parts]
    kappa = f" The {classes.columns.kappa} is {number(classes.everyone.kappa.value)}." if classes else ""
    yield Conclusion("fact", "Overall:", f"AUC {_joined(aucs)}.{kappa}")
    if retakes := about_retakes(parts[0].audit.measured):
        yield Conclusion("fact", f"Retakes, for {parts[0].view.title}:", retakes)
    allowing = f", allowing for {len(parts)} views" * (len(parts) > 1)
    unclear = [part.view.title for part in parts if part.of_kind("open")]
    if shown := [f"{part.view.title} ({named})" for part in parts if (named := part.of_kind("shown"))]:
        yield Conclusion("shown", f"Gaps found{allowing}:", f"{_joined(shown)}.")
    elif unclear:
        yield Conclusion("open", f"No gap was found{allowing},", "which is no proof that there is none.")
    if doubtful := [f"{part.view.title} ({part.doubtful})" for part in parts if part.doubtful]:
        yield Conclusion("open", "May be chance among this many views:", f"{_joined(doubtful)}.")
    if clear := [part.view.title for part in parts if {gap.kind for gap in part.gaps} == {"bounded"}]:
        yield Conclusion("bounded", f"No gap over {margin:g}:", f"{_joined(clear)}.")
    unjudged = [f"too few cases for some gaps in {_joined(unclear)}"] * bool(unclear)
    unjudged += [f"only one class in {_joined([view.title for view in lacking])}"] * bool(lacking)
    unjudged += ["no --groups to compare"] * (not parts[0].gaps)
    if unjudged:
        yield Conclusion("open", "Could not be judged:", f"{'; and '.join(unjudged)}.")
    if floor := parts[0].audit.floor:
        yield replace(floor.verdict, lead=f"{floor.title} for {parts[0].view.title}:")


@dataclass(frozen=True)
class ViewsAudit:
    """`metrics` has the rows of `metrics.csv`, and `audits` the audit of each view that has one, by its key."""

    metrics: pd.DataFrame
    _account: Account = field(repr=False)
    _parts: list[_Part] = field(repr=False)
    _classes: ClassReport | None = field(repr=False)
    _options: AuditOptions = field(repr=False)
    _source: Path | None = field(repr=False)

    @property
    def audits(self) -> dict[str, Audit]:
        return {part.view.key: part.audit for part in self._parts}

    @property
    def verdict(self) -> list[str]:
        return [str(line) for line in self._account.verdict]

    def with_notes(self, notes: Sequence[str] = (), cautions: Sequence[str] = ()) -> Self:
        """As `Audit.with_notes`."""
        return replace(self, _account=self._account.extended(notes, cautions))

    def __str__(self) -> str:
        rows, first = [], self._parts[0]
        for part in self._parts:
            everyone = part.audit.measured.everyone
            rows.append(
                (part.view.title, everyone.n, everyone.positives, with_interval(everyone.figures["auc"].estimate))
            )
        table = pd.DataFrame(rows, columns=["view", "n", "positives", "AUC"]).to_string(index=False)
        parts = (self._account.opening, [table], [f"{first.view.title}:", first.audit.auc_table], self._account.notes)
        return "\n\n".join([self._options.title or "", *map("\n".join, parts)])

    def save(self, folder: str | Path, preface: str = "") -> Path:
        """Write `report.html`, which holds the plots, and `metrics.csv`. Returns the report's path."""
        folder = Path(folder).expanduser()
        check_folder(folder, AUDIT_FILES, [self._source])
        first = self._parts[0].audit
        return write_report(
            folder,
            "audit/views.html",
            {"metrics.csv": self.metrics},
            dict.fromkeys(AUDIT_PLOTS),
            preface=preface,
            account=self._account,
            parts=self._parts,
            sections=[part.audit.section(f"view{position}-") for position, part in enumerate(self._parts, 1)],
            classes=self._classes,
            options=self._options,
            measured=first.measured,
            by_patient=first.by_patient,
            floor=first.floor,
            decision="What a view's own rule refers" * first.measured.model.decides,
        )


def _in_all(texts: list[list[str]]) -> list[str]:
    """The sentences that every view has."""
    return [text for text in texts[0] if all(text in of_view for of_view in texts)]


def audit_views(
    data: Predictions, views: Sequence[View], classes: ClassColumns | None = None, **shared: Any
) -> Audit | ViewsAudit:
    """Audit each view. One view without `classes` gives a plain `Audit`.

    Args:
        data: A DataFrame, or the path of a file, with a row for each image.
        views: The questions, starting with the one that decides a referral.
        classes: The columns for the confusion matrix and kappa, if the model predicts grades or classes.
        shared: The options of `audit_predictions`, except those that each view has.
    """
    keys = [view.key for view in views]
    if not views or len(set(keys)) < len(keys):
        raise InputError(f"A report needs at least one view, and each needs a key of its own. Got [{listing(keys)}].")
    options, source = [view.options(shared) for view in views], source_of(data)
    first = options[0].model_copy(update={"title": title_of(options[0], source)})
    named = (name for view in views for name in (view.score, view.label, view.threshold, view.decision))
    columns = [name for name in named if isinstance(name, str)]
    table = open_table(data, "The table", first, *columns, *([classes.true, classes.predicted] if classes else []))
    table, notes = rows_of_split(table, first.score, first)

    def audit(view_options: AuditOptions, notes: Sequence[str] = ()) -> Audit:
        cases = read_cases(table, view_options.score, view_options, Problems(table.source))
        return audit_cases(cases, view_options, notes, source)

    if len(views) == 1 and not classes:
        return audit(first, notes)
    audits, errors = {}, {}
    for view, view_options in zip(views, options, strict=True):
        try:
            audits[view.key] = audit(view_options.model_copy(update={"title": view.title}))
        except OneClassError as error:
            errors[view.key] = error
    if not audits:
        raise errors[keys[0]]
    parts = []
    for view in (view for view in views if view.key in audits):
        gaps = find_gaps(audits[view.key].measured, first.margin, len(audits))
        parts.append(_Part(view, audits[view.key], [gap for row in gaps for gap in row]))
    agreement = report_classes(table, classes, first) if classes else None
    lacking = [view for view in views if view.key in errors]
    cautions = _in_all([part.audit.account.cautions for part in parts])
    cautions += [f"{p.view.title}: {text}" for p in parts for text in p.audit.account.cautions if text not in cautions]
    notes += _in_all([part.audit.account.notes for part in parts])
    notes += [f"{view.title} has no audit. {errors[view.key]}" for view in lacking]
    notes += [f"The report has {count(len(parts), 'view')}. Each says which labels it counted."]
    tables = [(key, result.metrics) for key, result in audits.items()]
    if agreement:
        rows = marked_synthetic(agreement.metrics) if parts[0].audit.synthetic else agreement.metrics
        tables.append((agreement.columns.key, rows))
    metrics = pd.concat([rows.assign(view=key)[["view", *rows]] for key, rows in tables], ignore_index=True)
    account = Account(list(_verdict(parts, lacking, agreement, first.margin)), cautions, notes, [])
    return ViewsAudit(metrics, account, parts, agreement, first, source)
