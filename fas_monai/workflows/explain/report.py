"""An explanation, and its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fas_monai.audit import plots
from fas_monai.audit.account import Account
from fas_monai.audit.findings import about_the_rows, cautions, worse_unknowns
from fas_monai.audit.gaps import find_gaps
from fas_monai.audit.options import Options
from fas_monai.audit.page import write_report
from fas_monai.audit.runs import StoredRun
from fas_monai.audit.subsets import Measured, measure
from fas_monai.audit.wording import ends, number
from fas_monai.core.plots import plot_style
from fas_monai.core.report_files import REPORT
from fas_monai.stats.intervals import Estimate
from fas_monai.tables.status import SYNTHETIC, marked_synthetic
from fas_monai.workflows.explain.advice import on_reversed, opening
from fas_monai.workflows.explain.diagnosis import Diagnosis, diagnose
from fas_monai.workflows.explain.evidence import SMALLEST_SHARE, Evidence
from fas_monai.workflows.explain.last_layer import LastLayer
from fas_monai.workflows.explain.mixes import adjusted_aucs
from fas_monai.workflows.explain.remedies import REGRADE, Remedies

_CAUSE_COLUMNS = ["attribute", "group", "reference", "metric", "gap", "cause", "factor", "result"]
_CAUSE_COLUMNS += ["closed", "ci_low", "ci_high", "evidence"]
REGRADE_COLUMNS = ["image", "patient", "attribute", "group", "label", "split", "cross_fitted_probability"]
EXPLANATION_FILES = (REPORT, "explanation.csv", "causes.csv", REGRADE, "adjusted_auc.svg")


@dataclass(frozen=True)
class Example:
    """One of a group's worst errors. `views` maps captions to JPEG data URLs."""

    kind: str
    name: str
    score: float
    views: dict[str, str]


@dataclass(frozen=True)
class Explanation:
    """Printing it gives the lines that open its page."""

    evidence: Evidence
    options: Options
    remedies: Remedies
    measured: Measured
    layer: LastLayer | None
    diagnoses: list[Diagnosis]
    adjusted: pd.DataFrame
    account: Account
    gallery: dict[str, list[Example]] = field(default_factory=dict)
    regrade: pd.DataFrame | None = None

    @classmethod
    def of(
        cls, evidence: Evidence, options: Options, run: StoredRun | None = None, notes: Sequence[str] = ()
    ) -> "Explanation":
        (measured,) = measure(evidence.cases, options, int)
        layer = LastLayer(evidence, evidence.cohort) if evidence.cohort else None
        remedies, reversal = Remedies(run, options, evidence.specs), on_reversed(measured)
        table = [] if reversal else find_gaps(measured, options.margin)
        found = [(gaps, diagnose(evidence, gaps, layer)) for gaps in table]
        all_cautions = [*[f"{SYNTHETIC}."] * evidence.cases.synthetic, *(run.cautions if run else [])]
        all_cautions += [*cautions(measured, options.replicates), *worse_unknowns(measured, options.margin)]
        lines = [reversal] if reversal else list(opening(found, measured, remedies))
        account = Account(lines, all_cautions, [*notes, *about_the_rows(measured)], [])
        diagnoses = [diagnosis for _, of_attribute in found for diagnosis in of_attribute]
        return cls(evidence, options, remedies, measured, layer, diagnoses, adjusted_aucs(evidence, measured), account)

    @property
    def causes(self) -> pd.DataFrame:
        rows = [
            (
                *(question.attribute, question.worse, question.better, question.metric, question.gap),
                *(test.cause, test.factor, test.result),
                *(test.closed.value, test.closed.low, test.closed.high, test.text),
            )
            for diagnosis in self.diagnoses
            for question in [diagnosis.question]
            for test in diagnosis.tests
        ]
        return pd.DataFrame(rows, columns=_CAUSE_COLUMNS)

    def __str__(self) -> str:
        lines = [self.options.title or "", *self.account.opening, "These are associations, and no proof of a cause."]
        return "\n\n".join([*lines, "\n".join(self.account.notes)]).strip()

    def _forest(self) -> str | None:
        def line(label: str, auc: Estimate) -> plots.Line:
            return plots.Line(label, auc, f"{number(auc.value)} ({ends(auc.low, auc.high)})".removesuffix(" ()"))

        lines = []
        for breakdown in self.measured.breakdowns:
            for group in breakdown.having("auc"):
                adjusted = self.adjusted[
                    (self.adjusted["attribute"] == breakdown.name) & (self.adjusted["group"] == group.name)
                ]
                lines += [
                    plots.Line(f"{breakdown.name}: {group.name}"),
                    line("as it is", group.figures["auc"].estimate),
                ]
                for row in adjusted.itertuples():
                    lines.append(line(row.factor, Estimate(row.adjusted_auc, low=row.ci_low, high=row.ci_high)))
        if not lines:
            return None
        with plot_style():
            return plots.forest(
                lines, "AUC with its 95% interval", self.measured.everyone.figures["auc"].estimate.value
            )

    def save(self, folder: str | Path) -> Path:
        """Returns the page's path."""
        cases = self.evidence.cases
        tables = {"explanation.csv": self.adjusted, "causes.csv": self.causes, REGRADE: self.regrade}
        if cases.synthetic:
            tables = {name: None if rows is None else marked_synthetic(rows) for name, rows in tables.items()}
        return write_report(
            Path(folder).expanduser(),
            "workflows/explain/explanation.html",
            tables,
            {"adjusted_auc.svg": self._forest()},
            account=self.account,
            by_patient=cases.patients is not None,
            measured=self.measured,
            options=self.options,
            diagnoses=self.diagnoses,
            gallery=self.gallery,
            remedies=self.remedies,
            smallest_share=SMALLEST_SHARE,
            synthetic=cases.synthetic,
            threshold=cases.thresholds[0],
        )
