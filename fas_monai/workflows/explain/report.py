"""An explanation, and its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from fas_monai.audit.account import Account
from fas_monai.audit.findings import about_the_rows, cautions, worse_unknowns
from fas_monai.audit.gaps import Gap, find_gaps
from fas_monai.audit.group_plots import groups_forest
from fas_monai.audit.page import write_report
from fas_monai.audit.runs import StoredRun
from fas_monai.audit.subsets import Measured, measure
from fas_monai.core.report_files import REPORT
from fas_monai.tables.status import SYNTHETIC, marked_synthetic
from fas_monai.workflows.explain.advice import Remark, on_gap, on_reversed, on_the_rest
from fas_monai.workflows.explain.diagnosis import Diagnosis, diagnose
from fas_monai.workflows.explain.evidence import SMALLEST_SHARE, Evidence
from fas_monai.workflows.explain.exhibits import Exhibit, Picture
from fas_monai.workflows.explain.last_layer import LastLayer
from fas_monai.workflows.explain.mixes import adjusted_aucs
from fas_monai.workflows.explain.options import ExplainOptions
from fas_monai.workflows.explain.plots import adjusted_forest, causes_forest
from fas_monai.workflows.explain.remedies import REGRADE, Remedies
from fas_monai.workflows.explain.verdict import MEANINGS, gravest_first, verdict

_CAUSE_COLUMNS = ["attribute", "group", "reference", "metric", "gap", "cause", "factor", "result"]
_CAUSE_COLUMNS += ["closed", "ci_low", "ci_high", "evidence"]
REGRADE_COLUMNS = ["image", "patient", "attribute", "group", "label", "split", "cross_fitted_probability"]
_PLOTS = ("causes.svg", "groups.svg", "adjusted_auc.svg")
EXPLANATION_FILES = (REPORT, "explanation.csv", "causes.csv", REGRADE, *_PLOTS)
_ROWS, _ROWS_BESIDE_IMAGES = 17, 12  # Of a forest plot on the first screen.


@dataclass(frozen=True)
class Explanation:
    """Printing it gives the answer for each gap. `others` are the lines on what has no gap to explain.

    For a run, `exhibits` has the images that the causes of each gap blame, from the gravest gap. `errors` has each
    attribute's worst errors, and `pictures` all those images by their case.
    """

    evidence: Evidence
    options: ExplainOptions
    remedies: Remedies
    measured: Measured
    layer: LastLayer | None
    gaps: list[Gap]
    diagnoses: list[Diagnosis]
    others: list[Remark]
    adjusted: pd.DataFrame
    account: Account
    exhibits: list[list[Exhibit]] = field(default_factory=list)
    errors: list[Exhibit] = field(default_factory=list)
    opening_exhibit: Exhibit | None = None
    pictures: dict[int, Picture] = field(default_factory=dict)
    regrade: pd.DataFrame | None = None

    @classmethod
    def of(
        cls, evidence: Evidence, options: ExplainOptions, run: StoredRun | None = None, notes: Sequence[str] = ()
    ) -> "Explanation":
        (measured,) = measure(evidence.cases, options, int)
        layer = LastLayer(evidence, evidence.cohort) if evidence.cohort else None
        remedies, reversal = Remedies(run, options, evidence.specs), on_reversed(measured)
        table = [] if reversal else find_gaps(measured, options.margin)
        found = [(gaps, diagnose(evidence, gaps, layer)) for gaps in table]
        all_cautions = [*[f"{SYNTHETIC}."] * evidence.cases.synthetic, *(run.cautions if run else [])]
        all_cautions += leakage.cautions if (leakage := remedies.record.leakage) else []
        all_cautions += [*cautions(measured, options.replicates), *worse_unknowns(measured, options.margin)]
        others = [reversal] if reversal else list(on_the_rest(found, measured, options.margin))
        diagnoses = [diagnosis for _, of_attribute in found for diagnosis in of_attribute]
        gaps, adjusted = [gap for row in table for gap in row], adjusted_aucs(evidence, measured)
        lines = list(verdict(gravest_first(diagnoses), gaps, others, measured, remedies))
        account = Account(lines, all_cautions, [*notes, *about_the_rows(measured)], [])
        return cls(evidence, options, remedies, measured, layer, gaps, diagnoses, others, adjusted, account)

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
        answers = [*(on_gap(diagnosis, self.remedies) for diagnosis in self.diagnoses), *self.others]
        lines = [self.options.title or "", *map(str, answers), *(f"Caution: {text}" for text in self.account.cautions)]
        lines += ["These are associations, and no proof of a cause.", "\n".join(self.account.notes)]
        return "\n\n".join(lines).strip()

    def save(self, folder: str | Path) -> Path:
        """Returns the page's path."""
        cases = self.evidence.cases
        tables = {"explanation.csv": self.adjusted, "causes.csv": self.causes, REGRADE: self.regrade}
        if cases.synthetic:
            tables = {name: None if rows is None else marked_synthetic(rows) for name, rows in tables.items()}
        diagnoses = gravest_first(self.diagnoses)
        drawn = (
            causes_forest(diagnoses, _ROWS_BESIDE_IMAGES if self.opening_exhibit else _ROWS),
            groups_forest(self.measured, self.measured.breakdowns, self.gaps),
            adjusted_forest(self.measured, self.adjusted),
        )
        return write_report(
            Path(folder).expanduser(),
            "workflows/explain/explanation.html",
            tables,
            dict(zip(_PLOTS, drawn, strict=True)),
            account=self.account,
            by_patient=cases.patients is not None,
            measured=self.measured,
            options=self.options,
            diagnoses=diagnoses,
            forest_rows=_ROWS if drawn[0] and not self.opening_exhibit else 0,
            others=[replace(line, text=f"{line.text} {step}") for line, step in self.others],
            meanings=MEANINGS,
            exhibits=self.exhibits or [[] for _ in diagnoses],
            errors=self.errors,
            opening_exhibit=self.opening_exhibit,
            pictures=self.pictures,
            scores=self.evidence.score,
            remedies=self.remedies,
            smallest_share=SMALLEST_SHARE,
            synthetic=cases.synthetic,
            threshold=cases.thresholds[0],
        )
