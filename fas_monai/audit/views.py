"""One report on several binary views of a table, such as referable and vision-threatening DR, or several findings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fas_monai.audit.account import Account
from fas_monai.audit.cases import OneClassError, Predictions, open_table, read_cases, rows_of_split
from fas_monai.audit.classes import ClassColumns, ClassReport, report_classes
from fas_monai.audit.cohort import Origin
from fas_monai.audit.folder import check_folder
from fas_monai.audit.gaps import find_gaps
from fas_monai.audit.options import AuditOptions
from fas_monai.audit.page import write_report
from fas_monai.audit.single import Audit, audit_cases, source_of, title_of
from fas_monai.audit.views_verdict import Part, focus_of, views_for_whom, views_forest, views_how_good, views_what_next
from fas_monai.audit.wording import by_source, with_interval
from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.report_files import AUDIT_FILES, AUDIT_PLOTS
from fas_monai.tables.status import marked_synthetic

__all__ = ["ClassColumns", "View", "ViewsAudit", "audit_views"]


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
        return AuditOptions(
            **dict[str, Any](finding=self.title) | shared, **{name: getattr(self, name) for name in names}
        )


@dataclass(frozen=True)
class ViewsAudit:
    """`metrics` has the rows of `metrics.csv`, and `audits` the audit of each view that has one, by its key."""

    metrics: pd.DataFrame
    _account: Account = field(repr=False)
    _parts: list[Part] = field(repr=False)
    _classes: ClassReport | None = field(repr=False)
    _options: AuditOptions = field(repr=False)
    _source: Path | None = field(repr=False)
    _has_main: bool = field(repr=False)

    @property
    def audits(self) -> dict[str, Audit]:
        return {part.key: part.audit for part in self._parts}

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
            rows.append((part.title, everyone.n, everyone.positives, with_interval(everyone.figures["auc"].estimate)))
        table = pd.DataFrame(rows, columns=["finding", "n", "positives", "AUC"]).to_string(index=False)
        parts = (self._account.opening, [table], [f"{first.title}:", first.audit.auc_table], self._account.notes)
        return "\n\n".join([self._options.title or "", *map("\n".join, parts)])

    def save(self, folder: str | Path, preface: str = "") -> Path:
        """Write `report.html`, which holds the plots, and `metrics.csv`. Returns the report's path."""
        folder = Path(folder).expanduser()
        check_folder(folder, AUDIT_FILES, [self._source])
        first, (forest, forest_rows) = self._parts[0].audit, views_forest(self._parts)
        return write_report(
            folder,
            "audit/views.html",
            {"metrics.csv": self.metrics},
            dict.fromkeys(AUDIT_PLOTS),
            forest=forest,
            forest_rows=forest_rows,
            focus=focus_of(self._parts),
            has_main=self._has_main,
            preface=preface,
            account=self._account.for_a_page(),
            parts=self._parts,
            sections=[part.audit.section(f"view{position}-") for position, part in enumerate(self._parts, 1)],
            classes=self._classes,
            options=self._options,
            decision="What the model's rule for a finding flags" * first.measured.model.decides,
            **first.overview(),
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
    return audit_from(Origin(), data, views, classes, not classes or classes.ordered, shared)


def audit_from(
    origin: Origin,
    data: Predictions,
    views: Sequence[View],
    classes: ClassColumns | None,
    has_main: bool,
    shared: dict[str, Any],
) -> Audit | ViewsAudit:
    """`audit_views` for predictions of a known origin. With `has_main`, the first view stands for the model."""
    keys = [view.key for view in views]
    if not views or len(set(keys)) < len(keys):
        raise InputError(f"A report needs at least one view, and each needs a key of its own. Got [{listing(keys)}].")
    options, source = [view.options(shared) for view in views], source_of(data)
    first = options[0].model_copy(update={"title": title_of(options[0], source)})
    named = (name for view in views for name in (view.score, view.label, view.threshold, view.decision))
    columns = [name for name in named if isinstance(name, str)]
    table = open_table(data, "The table", first, *columns, *([classes.true, classes.predicted] if classes else []))
    size = len(table.frame)
    table, notes = rows_of_split(table, first.score, first)
    origin = origin.narrowed(size, len(table.frame))

    def audit(view_options: AuditOptions, notes: Sequence[str] = ()) -> Audit:
        cases = read_cases(table, view_options.score, view_options, Problems(table.source))
        is_first = view_options.score == first.score and view_options.finding == first.finding
        return audit_cases(cases, view_options, notes, source, origin if is_first else replace(origin, cohort=None))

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
        parts.append(Part(view.key, view.title, view.threshold, audits[view.key], [gap for row in gaps for gap in row]))
    agreement = report_classes(table, classes, first) if classes else None
    lacking = [view for view in views if view.key in errors]
    cautions = _in_all([part.audit.account.cautions for part in parts])
    cautions += by_source({p.title: [t for t in p.audit.account.cautions if t not in cautions] for p in parts})
    notes += _in_all([part.audit.account.notes for part in parts])
    notes += [f"{view.title} has no audit. {errors[view.key]}" for view in lacking]
    tables = [(key, result.metrics) for key, result in audits.items()]
    if agreement:
        rows = marked_synthetic(agreement.metrics) if parts[0].audit.synthetic else agreement.metrics
        tables.append((agreement.columns.key, rows))
    metrics = pd.concat([rows.assign(view=key)[["view", *rows]] for key, rows in tables], ignore_index=True)
    has_main &= parts[0].key == keys[0]
    kinds = "classes" if classes and not classes.ordered else "findings"
    verdict = [
        *views_how_good(parts, agreement, has_main),
        *views_for_whom(parts, [view.title for view in lacking], first.margin, kinds, has_main),
        *views_what_next(parts, first, origin, has_main),
    ]
    return ViewsAudit(metrics, Account(verdict, cautions, notes, []), parts, agreement, first, source, has_main)
