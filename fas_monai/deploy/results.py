"""`results.csv`, which only grows."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from filelock import FileLock

from fas_monai.deploy.instances import Instance
from fas_monai.deploy.model import ExportedModel
from fas_monai.errors import Problems
from fas_monai.tables.columns import read_numbers
from fas_monai.tables.reading import read_table
from fas_monai.tables.writing import write_csv

_ROUNDING = 1e-4


class Row(NamedTuple):
    file: str
    sop_instance_uid: str
    eye: str
    probability: float | None
    decision: int | None
    status: str
    note: str


def rows_of(instance: Instance, model: ExportedModel) -> list[Row]:
    """A row for each of the image's files."""
    probability, (status, reason) = instance.probability, instance.verdict
    decision = None if probability is None else int(probability >= model.threshold)
    files = {name: str(header.get("SOPInstanceUID", "")) for name, header in instance.others.items()}
    files = {instance.file: instance.sop_instance_uid} | files
    shared = [f"{len(files)} files from {instance.file} on hold this one volume."] * (len(files) > 1)
    note = ". ".join(filter(None, [reason, " ".join([*instance.notes, *shared, *model.notes])]))
    return [Row(name, uid, instance.eye, probability, decision, status, note) for name, uid in files.items()]


def earlier_images(path: Path) -> set[str]:
    """The SOP Instance UID of each image that has a report from an earlier run."""
    if not path.exists():
        return set()
    table = read_table(path, Row._fields)
    return set(table.column("sop_instance_uid")[table.column("status") != "refused"])


def add_results(rows: Sequence[Row], path: Path) -> None:
    """Add the rows that the table lacks. Its own rows stay, and so does any column that a user has added."""
    with FileLock(path.with_name(".lock")):
        parts, known = [], defaultdict(list)
        if path.exists():
            table = read_table(path, Row._fields)
            scores = read_numbers(table.column("probability").replace("", "-1"), Problems(table.source))
            names = (table.column(name) for name in ("file", "sop_instance_uid", "status"))
            for *key, score in zip(*names, scores, strict=True):
                known[tuple(key)].append(score)
            parts.append(table.frame)

        def is_new(row: Row) -> bool:
            score = -1 if row.probability is None else row.probability
            return not any(
                abs(old - score) <= _ROUNDING for old in known[row.file.strip(), row.sop_instance_uid, row.status]
            )

        if new := list(filter(is_new, rows)):
            write_csv(pd.concat([*parts, pd.DataFrame(new, columns=Row._fields, dtype=object)]), path)
