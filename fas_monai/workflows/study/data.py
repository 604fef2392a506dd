"""The manifest of some of a study's runs: checked, stamped, and split once for all of them."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError
from fas_monai.core.files import digest, sha256, stamp
from fas_monai.tables.attributes import Attribute, cross, group_key, read_attribute
from fas_monai.tables.manifest import Layout, Manifest
from fas_monai.tables.splits import fold_splits, joined_patients, split_by_patient
from fas_monai.tables.writing import write_csv
from fas_monai.workflows.study.spec import Study

SIDE = "study_side"  # The column that says whether a row is of the site that was left out.


def _contents(stamps: list[list[tuple[str, int, int]]]) -> list[str]:
    """A key that the copies of an image share. Only files of equal size are read."""
    sizes = [tuple(size for *_, size in files) for files in stamps]
    times = Counter(sizes)
    return [
        "".join(sha256(Path(name)) for name, *_ in files if Path(name).is_file()) if times[size] > 1 else ""
        for files, size in zip(stamps, sizes, strict=True)
    ]


@dataclass(frozen=True)
class Split:
    """One division of the rows. `left_out` names its fold or its site, if the study has several.

    `changes` are the flags that lead a run to it. `stamp` changes with the table or with any image. `rows` are for a
    file of the study's own, where the user's does not serve.
    """

    left_out: str
    stamp: str
    changes: dict[str, str | None]
    rows: pd.DataFrame | None


class StudyData:
    """`splits` has one for each fold or site, or else just one.

    `refusal` says why no run may start on a table that does not give its patients. A finished study of it still opens.
    """

    def __init__(
        self,
        path: Path,
        root: Path | None,
        layout: Layout,
        split_seed: int,
        encoding: str | None,
        study: Study,
        out: Path,
    ) -> None:
        table, root = layout.read(path, encoding), root or path.parent
        reading, self.refusal = replace(layout, attribute=(), folds=study.folds), None
        try:
            manifest = Manifest(table, reading, root, trains=True)
        except InputError as error:
            manifest, self.refusal = Manifest(table, reading.as_released(table), root), error
        table, problems = manifest.table, manifest.problems
        if manifest.layout.patient_pattern:  # Each run applies the pattern itself.
            table = replace(table, frame=table.frame.drop(columns=manifest.layout.patient_ids))
        specs = dict.fromkeys(filter(None, [*layout.attribute, study.outside]))
        attributes = {spec: read_attribute(table, spec, layout.unknown, problems, layout.known) for spec in specs}
        self.notes = [*manifest.reading, *manifest.notes, *(text for a in attributes.values() for text in a.remarks)]
        self.groups = {spec: attribute.names for spec, attribute in attributes.items()}
        for spec, names in self.groups.items():
            if len(names) < 2:
                problems.add(-1, f"'{spec}' needs two known groups or more")
        if study.outside:
            sites = attributes[study.outside]
            for row in table.frame.index[sites.codes < 0]:
                problems.add(row, f"'{sites.name}' is not a known site, and 'outside' needs each row's")
        stamps = [stamp(image) for image in manifest.paths]
        for index in (index for index, found in enumerate(stamps) if not found):
            manifest.add_image_problem(index, "there is no such file")
        problems.raise_any()
        changes: dict[str, str | None] = {"manifest": str(path), "dataset_dir": str(root)}
        if manifest.split is not None and not study.outside:
            self.splits = [Split("", digest((table.frame.to_csv(), stamps))[:12], changes, None)]
            return
        # These flags were about the user's file, and the runs read ours.
        given = {"encoding": encoding, "split_column": layout.split_column}
        changes |= dict.fromkeys(flag for flag, value in given.items() if value)
        strata = reduce(cross, (attributes[spec] for spec in layout.attribute)).codes
        people, copies = manifest.people(), _contents(stamps)
        dealing = people, manifest.strata, strata, split_seed, copies
        rows = table.frame.drop(columns={table.find("split")} - {"split", None})
        if study.folds:
            folds = enumerate(fold_splits(*dealing, study.folds), 1)
            tables = {f"fold {number}": rows.assign(split=split) for number, split in folds}
        else:
            rows = rows.assign(split=split_by_patient(*dealing) if manifest.split is None else manifest.split)
            tables = self._without_each(sites, rows, joined_patients(people, copies)) if study.outside else {"": rows}
        self.splits = []
        for left_out, split_rows in tables.items():
            key = digest((split_rows.to_csv(), stamps))[:12]
            self.splits.append(
                Split(left_out, key, changes | {"manifest": str(out / "splits" / f"{key}.csv")}, split_rows)
            )

    def _without_each(self, sites: Attribute, rows: pd.DataFrame, people: np.ndarray) -> dict[str, pd.DataFrame]:
        """For each site, the table in which all its rows are tested, and none of its patients is anywhere else."""
        tables = {}
        for code, site in enumerate(sites.names):
            outside = sites.codes == code
            shared = ~outside & pd.Series(people).isin(people[outside]).to_numpy()
            columns = {"split": rows["split"].mask(outside, "test"), SIDE: np.where(outside, "outside", "inside")}
            tables[site] = rows.assign(**columns)[~shared]
            if shared.any():
                self.notes.append(
                    f"Rows of other sites that share a patient or an image with {site}, and so are left out with it: "
                    f"{shared.sum():,}."
                )
        return tables

    def has_group(self, attribute: str, group: str) -> bool:
        return group_key(group) in map(group_key, self.groups[attribute])

    def save_splits(self) -> None:
        for split in self.splits:
            if split.rows is not None:
                write_csv(split.rows, Path(str(split.changes["manifest"])))
