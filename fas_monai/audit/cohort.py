"""The flow of images from a manifest or a table to the analysis, and the table of the cohort (TRIPOD+AI, item 20)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fas_monai.audit.cases import Cases, read_attributes
from fas_monai.audit.options import Options
from fas_monai.audit.wording import count
from fas_monai.core.errors import InputError, Problems
from fas_monai.runs.leakage import Leakage
from fas_monai.runs.record import RunRecord
from fas_monai.stats.groups import UNKNOWN
from fas_monai.tables.attributes import Attribute
from fas_monai.tables.manifest import Layout
from fas_monai.tables.patients import read_patients
from fas_monai.tables.reading import NONE, Table
from fas_monai.tables.splits import read_split

SPLITS = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Stage:
    """A box of the flow, and what leaves the flow after it."""

    amount: str
    text: str
    left_out: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.amount} {self.text}" + f". Left out: {'; '.join(self.left_out)}" * bool(self.left_out) + "."


@dataclass(frozen=True)
class Tally:
    patients: int
    cases: int
    positives: int


@dataclass(frozen=True)
class CohortTable:
    """`lines` have a tally for each of `columns`, by attribute and group. Both are empty for everyone."""

    noun: str
    columns: list[str]
    lines: dict[tuple[str, str], list[Tally]]

    @classmethod
    def of(
        cls,
        noun: str,
        columns: Mapping[str, np.ndarray],
        label: np.ndarray,
        patient: np.ndarray,
        attributes: Sequence[Attribute],
        others: Mapping[str, np.ndarray] = {},
    ) -> "CohortTable":
        """`columns` mark their cases. `others` are further labels. A case without a label is in no tally."""

        def tallies(members: np.ndarray | bool, label: np.ndarray) -> list[Tally]:
            cells = [column & members & (label >= 0) for column in columns.values()]
            return [Tally(len(np.unique(patient[cell])), int(cell.sum()), int(label[cell].sum())) for cell in cells]

        lines = {("", ""): tallies(True, label)}
        for attribute in attributes:
            for code, name in (*enumerate(attribute.names), (UNKNOWN, "unknown")):
                if (members := attribute.codes == code).any():
                    lines[attribute.name, name] = tallies(members, label)
        lines |= {("Other findings", name): tallies(True, labels) for name, labels in others.items()}
        return cls(noun, list(columns), lines)


@dataclass(frozen=True)
class Origin:
    """What is known of the predictions beyond their table: the stages before it, and the run that made them.

    `overrides` are the flags that the user gave in place of the run's own, which an advised command repeats.
    """

    stages: Sequence[Stage] = ()
    cohort: CohortTable | None = None
    run: Path | None = None
    leakage: Leakage | None = None
    place: str = "in the table"
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def narrowed(self, before: int, after: int) -> "Origin":
        """With the step from a table to one of its splits."""
        if before == after:
            return self
        stage = Stage(count(before, "image"), self.place, [f"{before - after:,} in the other splits"])
        return replace(self, stages=[*self.stages, stage], place="in the split that is reported")


def origin_in(
    manifest: Table,
    layout: Layout,
    split: np.ndarray | None,
    reported: str,
    groups: Sequence[str],
    unlabelled: int | None,
) -> Origin:
    """Of the predictions for one split of a fitted manifest, or for `all`. A row of no split was not used.

    `unlabelled` counts the rows that the manifest had besides, if that is known.
    """
    task, problems, size = layout.make_task(), Problems(manifest.source), len(manifest.frame)
    first = Stage(count(size + (unlabelled or 0), "image"), "with a label " * (unlabelled is None) + "in the manifest")
    left_out = [f"{unlabelled or 0:,} whose label is ungradable or missing"] * bool(unlabelled)
    if split is None:
        return (
            Origin([replace(first, left_out=left_out)], place="with a label") if left_out else Origin(place=first.text)
        )
    columns = {name: split == key for key, name in SPLITS.items() if key in split}
    if reported != "all":
        left_out += [
            f"{rows.sum():,} in the {name} split" for name, rows in columns.items() if name != SPLITS[reported]
        ]
    if unused := np.count_nonzero(~np.isin(split, list(SPLITS))):
        left_out.append(f"{unused:,} beyond --train_fraction")
    targets = task.read(manifest, problems)
    has_patients = layout.patient_ids != NONE
    patient = read_patients(manifest.column(layout.patient_ids), problems).factorize()[0] if has_patients else None
    options = Options(**dict[str, Any](layout.audit_options(), groups=list(groups)))
    cohort = CohortTable.of(
        "image",
        columns,
        task.labels(targets),
        np.arange(size) if patient is None else patient,
        read_attributes(manifest, options, problems),
        {layout.finding_of(view): targets[:, view.output] for view in task.views[1:]},
    )
    if not left_out:
        return Origin(cohort=cohort, place=first.text)
    place = "with a label" if reported == "all" else f"in the {SPLITS[reported]} split"
    return Origin([replace(first, left_out=left_out)], cohort, place=place)


def origin_of_run(folder: Path, options: Options) -> Origin:
    """From what the run stored. Its manifest's rows without a label are not among that."""
    record, stored = RunRecord.read(folder / "run.json"), folder / "split.csv"
    assert record
    origin, place = Origin(), "that the run tested"
    if stored.exists():
        table, layout, _ = record.layout.fitted(record.layout.read(stored), stored=True)
        split = read_split(table.column(str(layout.split_column)), None, Problems(table.source))
        of_groups = partial(origin_in, table, layout, split, "test" if "test" in split else "all", unlabelled=None)
        try:
            origin = of_groups(options.groups)
        except InputError:  # A column may be the predictions' alone, or have too many groups in the whole manifest.
            origin = of_groups(layout.attribute)
        own, place = layout.audit_options(), origin.place
        if any(getattr(options, name) != own[name] for name in ("label", "positive")):
            return replace(origin, cohort=None)  # The table would count another finding.
    return replace(origin, run=folder, leakage=record.leakage, place=place)


def amount_of(cases: Cases, rows: np.ndarray | slice = slice(None)) -> str:
    """Such as "240 images of 120 patients"."""
    patient = cases.patient[rows]
    names_patients = cases.patients is not None and cases.noun != "patient"
    return count(len(patient), cases.noun) + f" of {count(len(np.unique(patient)), 'patient')}" * names_patients


def flow(origin: Origin, read: Cases, counted: Cases, finding: str, decides: bool) -> Iterator[Stage]:
    """From the origin's first stage to the cases of the AUC. `read` are the table's rows, and `counted` its units."""
    yield from origin.stages
    left_out = [f"{count(amount, 'image')} {reason}" for reason, amount in read.exclusions.items()]
    is_merged = read.noun != counted.noun
    if left_out or is_merged or not origin.stages:
        yield Stage(amount_of(read), origin.place, left_out)
        place = "judged by their worst image and " * is_merged
    else:
        place = f"{origin.place}, all "
    if left_out and is_merged:
        yield Stage(amount_of(read, read.usable), "remain")

    def analysed(rows: np.ndarray | slice, text: str, left_out: Sequence[str] = ()) -> Stage:
        return Stage(amount_of(counted, rows), f"{text}: {counted.label[rows].sum():,} with {finding}", left_out)

    if ungradable := np.count_nonzero(~counted.ranked):
        reason = "ungradable or refused" if counted.noun == "image" else "with ungradable images and no score"
        text = "analysed for sensitivity and specificity" if decides else "counted"
        yield analysed(slice(None), place + text, [f"{ungradable:,} {reason}"])
        yield analysed(counted.ranked, "analysed for AUC and calibration")
    else:
        yield analysed(slice(None), f"{place}analysed")
