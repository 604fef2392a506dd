"""Training, validation and test sets that share no patient."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.stats.groups import fold
from fas_monai.tables.cells import folded, report_cells
from fas_monai.tables.reading import NONE, Table

SHARES = {"train": 0.7, "val": 0.1, "test": 0.2}
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SPELLINGS |= {"validate": "val", "dev": "val", "tune": "val", "tuning": "val", "holdout": "test"}
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_MOST_PARTS = 8
_VALIDATED_ONE_IN = 8


def _part(key: str) -> str:
    key = re.sub(r"[\s_-]*(set|split|data)$", "", key)
    return _SPELLINGS.get(key, key)


def _parts(column: pd.Series) -> pd.Series:
    keys = folded(column)
    return keys.map({key: _part(key) for key in keys.unique()}).astype(object)


def names_a_split(cells: Iterable[object]) -> bool:
    return any(_part(key := fold(cell)) in SHARES or _TRAINING.search(key) for cell in cells)


def _is_split(parts: pd.Series) -> bool:
    """A column that says "test" in every row, or in a few, may be about something else. One with a training part and
    another is a split, though its other words may need correcting."""
    known = parts[parts.isin(SHARES)]
    if len(known) > len(parts) / 2 and known.nunique() > 1:
        return True
    shares = parts.value_counts(normalize=True)
    return (
        1 < len(shares) <= _MOST_PARTS and sum(share for part, share in shares.items() if _TRAINING.search(part)) > 0.1
    )


def find_split(table: Table, named: str | None) -> str | None:
    """The column that says train, val or test, under any name. One that is called `split` takes precedence."""
    if named:
        return None if named.casefold() == NONE else str(table.column(named).name)
    found = {}
    for name, column in table.frame.items():
        is_named = name == table.find("split")
        # Two or three codes under that name may stand for train and test. More are the folds of a cross-validation.
        if names_a_split(column.head(1000).astype(str).unique()) or (is_named and 1 < column.nunique() <= len(SHARES)):
            split = _parts(column)
            if is_named or _is_split(split):
                found[name] = tuple(split)
            if is_named:
                return name
    if len(set(found.values())) > 1:
        names = listing(f"'{name}'" for name in found)
        raise InputError(f"{table.source} has several splits, in {names}. Name one with --split_column.")
    return next(iter(found), None)


def default_split(split: np.ndarray | None) -> str:
    """The rows to report on, if the user does not say."""
    return next((name for name in ("test", "val") if split is not None and name in split), "all")


def read_split(column: pd.Series, patients: pd.Series | None, problems: Problems) -> np.ndarray:
    split = _parts(column)
    report_cells(
        column[~split.isin(SHARES)], problems, "not train, val or test: correct it, or pass --split_column none"
    )
    if patients is not None:
        rows = pd.DataFrame({"patient": patients, "split": split})[split.isin(SHARES) & (patients != "")]
        for patient, patient_rows in rows[rows.groupby("patient")["split"].transform("nunique") > 1].groupby("patient"):
            where = listing(f"{name} in row {row}" for row, name in patient_rows["split"].items())
            problems.add(
                patient_rows.index[0], f"patient {patient!r} is in more than one split: {where}", "leak", repr(patient)
            )
    return split.to_numpy(str)


def joined_patients(patients: np.ndarray, copies: Sequence[str]) -> np.ndarray:
    """Each row's patient id. Patients who share an image are merged, under the first of their ids."""
    rows = pd.DataFrame({"patient": patients, "content": copies})
    shared = rows["content"] != ""
    while True:
        first = rows.groupby("content")["patient"].transform("min").where(shared, rows["patient"])
        first = first.groupby(rows["patient"]).transform("min")
        if (first == rows["patient"]).all():
            return first.to_numpy()
        rows["patient"] = first


def _people(
    patients: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int, copies: Sequence[str] | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows, and the patients by their highest label and group, in a random order within those."""
    patients = patients if copies is None else joined_patients(patients, copies)
    rows = pd.DataFrame({"patient": patients, "label": labels, "group": groups})
    people = rows.groupby("patient").max().sample(frac=1, random_state=seed)
    return rows, people.sort_values(["label", "group"], kind="stable")


def fold_splits(
    patients: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int, copies: Sequence[str] | None, folds: int
) -> list[np.ndarray]:
    """Each fold's split of the rows, with the arguments of `split_by_patient`. Every row is tested in one of them.

    A fold validates on an eighth of the other patients of each label, and trains on the rest.
    """
    rows, people = _people(patients, labels, groups, seed, copies)
    tested_in, splits = np.arange(len(people)) % folds, []
    for number in range(folds):
        others = people[tested_in != number].groupby("label")["label"]
        size = others.transform("size")
        turn = (others.cumcount() + number) % size.clip(upper=_VALIDATED_ONE_IN)
        split = pd.Series(np.where((turn == 0) & (size > 1), "val", "train"), turn.index).reindex(people.index)
        splits.append(rows["patient"].map(split.fillna("test")).to_numpy(str))
    return splits


def split_by_patient(
    patients: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int, copies: Sequence[str] | None = None
) -> np.ndarray:
    """Each row's split, stratified by the patient's highest label and group. The order of the rows does not matter.

    Dealing patients out in turn works for a stratum of any size, where scikit-learn's splitters refuse small ones.
    `copies` has a key for each row's content, or an empty string. Rows with one key stay together, with their patients.
    """
    rows, people = _people(patients, labels, groups, seed, copies)
    shares, dealt = np.array(list(SHARES.values())), []
    for _, stratum in people.groupby("label"):
        counts = np.zeros(len(shares))
        for turn in range(len(stratum)):
            # The first three go one to each split, so that each has both classes if that can be.
            choice = turn if turn < len(shares) else int(np.argmax(shares * (turn + 1) - counts))
            counts[choice] += 1
            dealt.append(list(SHARES)[choice])
    return rows["patient"].map(pd.Series(dealt, index=people.index)).to_numpy(str)


def share_of_patients(patients: np.ndarray, labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A stratified subsample of patients, with at least one of each class. Subsamples of different sizes are nested."""
    people = pd.Series(labels).groupby(patients).max().sample(frac=1, random_state=seed)
    classes = people.groupby(people)
    kept = classes.cumcount() < (share * classes.transform("size")).round().clip(lower=1)
    return kept[patients].to_numpy()
