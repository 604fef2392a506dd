"""What an adaptation changed: the first screen of the new run's report, and the summary in the terminal."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fas_monai.audit import differences as words_of_differences
from fas_monai.audit.account import Account
from fas_monai.audit.comparison_plot import forest_of_groups
from fas_monai.audit.comparison_verdict import losses_in_words, no_loss
from fas_monai.audit.differences import Differences, as_text, change_with_interval, where
from fas_monai.audit.page import render
from fas_monai.audit.subsets import Subset
from fas_monai.audit.wording import FOR_WHOM, NAMES, WHAT_NEXT, Conclusion, count, number, with_interval
from fas_monai.core.errors import listing
from fas_monai.core.forest import Panel, Point
from fas_monai.runs.outcome import Outcome
from fas_monai.runs.record import AdaptationRecord, RunRecord
from fas_monai.tables.status import SYNTHETIC

BEFORE_AND_AFTER = ["before", "after"]
_WHAT_CHANGED = "What changed?"


@dataclass(frozen=True)
class BeforeAndAfter:
    """`record` and `folder` are the new run's."""

    results: Differences
    record: RunRecord
    folder: Path

    @property
    def _adaptation(self) -> AdaptationRecord:
        assert self.record.adaptation
        return self.record.adaptation

    def _lead(self) -> Conclusion:
        auc, sensitivity, specificity = self.results.overall.values()
        moves = [f"from {row.a:.1%} to {row.b:.1%}" for row in (sensitivity, specificity)]
        lead = f"Adapting took the sensitivity for {self.results.finding} {moves[0]} and the specificity {moves[1]},"
        if not auc.difference:
            return Conclusion("fact", lead, f"while the AUC stayed at {number(auc.b)}.")
        text = f"while the AUC went from {number(auc.a)} to {number(auc.b)}, a change of {change_with_interval(auc)}."
        return Conclusion("fact", lead, text)

    @property
    def basis(self) -> str:
        """Which patients the figures are from."""
        learned_from = count(self._adaptation.patients, "local patient")
        if not self._adaptation.cross_fitted:
            return f"It was adapted on {learned_from}, and tested on others: {self.results.cohort}."
        return (
            f"It was adapted and measured on the same {self.results.cohort}. The new scores are out-of-fold: each is "
            "from a fit without that patient. The threshold and the calibration were set on them, so the figures after "
            "adapting are optimistic."
        )

    def _errors(self) -> Conclusion:
        results, everyone = self.results, self.results.everyone
        missed, flagged = zip(*map(results.errors, (0, 1)), strict=True)
        text = (
            f"Of {count(everyone.positives, everyone.noun)} with {results.finding}, it misses {missed[1]:,}, against "
            f"{missed[0]:,} before. Of {everyone.n - everyone.positives:,} without it, it wrongly flags "
            f"{flagged[1]:,}, against {flagged[0]:,}."
        )
        retakes = results.retakes(1)
        text += f" A retake, for want of gradable images, counts as flagged: {retakes:,} in all." * bool(retakes)
        return Conclusion("fact", "", text, heading=_WHAT_CHANGED)

    def _for_whom(self) -> Iterator[Conclusion]:
        results, phrases = self.results, []
        groups = [row for row in results.rows.values() if row.group and results.subset(row).figures[row.metric].enough]
        for metric in ("sensitivity", "specificity"):
            if rows := [row for row in groups if row.metric == metric and row.b < results.overall[metric].b]:
                lowest = min(rows, key=lambda row: row.b)
                phrases.append(f"{metric} is lowest {where(lowest)} ({lowest.b:.1%})")
        if phrases:
            yield Conclusion("fact", "", f"After adapting, {', and '.join(phrases)}. The audit tests such gaps.")
        if results.losses(1):
            yield Conclusion("shown", "It is worse than before", losses_in_words(results, 1))
        else:
            yield no_loss(results, "No group is shown to be worse off than before.", "")

    def _reason_not_to_use(self) -> str:
        results, floor = self.results, self.record.settings.get("sensitivity_floor")
        if self._adaptation.unseparated:
            names = listing(self._adaptation.unseparated)
            return f"It is not shown to do better than chance for {names}. Label more patients, or train a new model."
        if results.is_shown(auc := results.overall["auc"]) and auc.difference < 0:
            return "The AUC fell. Label more patients, and adapt the old model again."
        if floor and results.measured[1].everyone.figures["sensitivity"].estimate.high < floor:
            return f"Its sensitivity is below the floor of {floor:.0%}. Find out how the test patients differ."
        return ""

    def _what_next(self) -> Conclusion:
        if reason := self._reason_not_to_use():
            return Conclusion("shown", "Do not use it yet.", reason)
        if self._adaptation.cross_fitted:
            text = "Test it on other patients of this site before any clinical use. To export it:"
        else:
            text = (
                "For another balance of errors, adapt again with another --sensitivity. If this one suits, export it:"
            )
        folder = self.folder.relative_to(Path.cwd()) if self.folder.is_relative_to(Path.cwd()) else self.folder
        words = ["fas-monai", "export", str(folder), "--out", "site_model"]
        if not (self.record.settings["finding"] or self.record.synthetic or Outcome.of(self.record).several):
            words += ["--finding", "NAME OF THE DISEASE"]
        return Conclusion("fact", "", text, command=shlex.join(words))

    def _verdict(self) -> list[Conclusion]:
        for_whom = (replace(line, heading=FOR_WHOM) for line in self._for_whom())
        return [self._errors(), *for_whom, replace(self._what_next(), heading=WHAT_NEXT)]

    def _plot(self) -> str:
        def cell(row: Any, pair: Sequence[Subset]) -> list[Point]:
            figures = [subset.figures[row.metric] for subset in pair]
            return [Point(x.estimate.value, x.estimate.low, x.estimate.high, hollow=not x.enough) for x in figures]

        shares = [Panel(NAMES[name], form="{:.0%}", limits=(0, 1)) for name in ("sensitivity", "specificity")]
        return forest_of_groups(self.results, cell, [Panel("AUC"), *shares], BEFORE_AND_AFTER)

    def html(self) -> str:
        """A section that stands before the audit of the new model, which has the other cautions."""
        section = render(
            "workflows/adapt/adapt.html",
            prefix="before_after_",
            options=SimpleNamespace(title="Before and after adapting the model to this site"),
            lead=self._lead(),
            basis=self.basis,
            notes=self.record.notes,
            account=Account(self._verdict(), [f"{SYNTHETIC}."] * self.record.synthetic, [], []),
            results=self.results,
            say=words_of_differences,
            plots={"before_after.svg": self._plot()},
            cautions=len(self.record.cautions),
        )
        return f'<section class="preface">{section}</section>'

    def _calibration(self) -> Conclusion:
        errors = (measured.everyone.figures["calibration_error"].estimate for measured in self.results.measured)
        text = f"The calibration error went from {' to '.join(map(with_interval, errors))}."
        return Conclusion("fact", "", text, heading=_WHAT_CHANGED)

    def summary(self, notes: list[str]) -> str:
        errors, *rest = self._verdict()
        account = Account([self._lead(), errors, self._calibration(), *rest], self.record.cautions, notes, [])
        return as_text(self.results, account, self.basis, sides=(0, 1))
