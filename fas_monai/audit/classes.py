"""The part of a report that compares predicted grades or classes with the true ones."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import pandas as pd

from fas_monai.audit.cases import patient_column, read_attributes
from fas_monai.audit.figures import COLUMNS
from fas_monai.audit.options import Options
from fas_monai.audit.wording import count
from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.stats.agreement import Agreement, agreements
from fas_monai.stats.groups import UNKNOWN
from fas_monai.stats.intervals import FEWEST_PATIENTS, Estimate
from fas_monai.tables.labels import read_classes
from fas_monai.tables.patients import read_patients
from fas_monai.tables.reading import Table
from fas_monai.tables.status import read_status


@dataclass(frozen=True)
class ClassColumns:
    """The columns of true and of predicted classes, and every class's name. Grades are `ordered`, from the lowest."""

    true: str
    predicted: str
    names: Sequence[str]
    ordered: bool

    @property
    def key(self) -> str:
        return "grades" if self.ordered else "classes"

    @property
    def kappa(self) -> str:
        return "quadratic kappa" if self.ordered else "kappa"


@dataclass(frozen=True)
class ClassReport:
    """`groups` are by attribute and group, and start with everyone, for whom both are empty."""

    columns: ClassColumns
    groups: dict[tuple[str, str], Agreement]
    note: str

    @property
    def everyone(self) -> Agreement:
        return self.groups["", ""]

    @staticmethod
    def remark(measured: Agreement) -> str:
        if np.isnan(measured.kappa.value):
            return "undefined: the true classes are all one"
        if np.isnan(measured.kappa.low):
            return "no interval: every replicate gives the same kappa"
        return "too small to judge" * (measured.patients < FEWEST_PATIENTS)

    @property
    def metrics(self) -> pd.DataFrame:
        names, rows = self.columns.names, []
        for key, measured in self.groups.items():
            values = [
                (self.columns.kappa.replace(" ", "_"), measured.kappa, self.remark(measured)),
                ("accuracy", measured.accuracy, "too small to judge" * (measured.patients < FEWEST_PATIENTS)),
                *(
                    (f"confusion:{names[i]}:{names[j]}", Estimate(n), "")
                    for (i, j), n in np.ndenumerate(measured.confusion)
                ),
            ]
            rows += [
                (*key, name, *astuple(value), measured.confusion.sum(), None, note) for name, value, note in values
            ]
        return pd.DataFrame(rows, columns=COLUMNS).astype({"positives": "Int64"})


def report_classes(table: Table, columns: ClassColumns, options: Options) -> ClassReport:
    """It counts rows whatever the unit, since a predicted class is one image's."""
    problems, predictions = Problems(table.source), table.column(columns.predicted)
    true = read_classes(table.column(columns.true), columns.names, options.ungradable, problems)
    status = read_status(table, table.column(options.score))
    counted = (true >= 0) & (True if status is None else status == "ok")
    predicted = read_classes(predictions[counted], columns.names, (), problems, optional=False)
    name = patient_column(table, options.score, options)
    patients = read_patients(table.column(name), problems).to_numpy() if name else np.arange(len(true))
    attributes = read_attributes(table, options, problems)
    problems.raise_any()
    if not counted.any():
        raise InputError(f"No row of {table.source} has both a true and a predicted class of {listing(columns.names)}.")
    true, patient, codes = true[counted], patients[counted], [attribute.codes[counted] for attribute in attributes]
    # Sort the rows, so that the bootstrap does not depend on the order of the file.
    patient = np.unique(patient, return_inverse=True)[1] if name else np.lexsort([*codes, true, predicted]).argsort()
    subsets = {("", ""): np.arange(len(true))}
    for attribute, group_codes in zip(attributes, codes, strict=True):
        for code, group in (*enumerate(attribute.names), (UNKNOWN, "unknown")):
            if len(rows := np.flatnonzero(group_codes == code)):
                subsets[attribute.name, group] = rows
    found = agreements(
        true,
        predicted,
        patient,
        list(subsets.values()),
        classes=len(columns.names),
        quadratic=columns.ordered,
        replicates=options.replicates,
        seed=options.seed,
    )
    note = f"Kappa, accuracy and the confusion matrices count {count(len(true), 'image')}."
    note += f" The other {(~counted).sum():,} have no label or no result." * (not counted.all())
    return ClassReport(columns, dict(zip(subsets, found, strict=True)), note)
