"""Training, validation and test sets that share no patient."""

import numpy as np
import pandas as pd

from fas_monai.errors import Problems, listing
from fas_monai.tables.columns import folded

SHARES = {"train": 0.7, "val": 0.1, "test": 0.2}
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def read_split(column: pd.Series, patients: pd.Series | None, problems: Problems) -> np.ndarray:
    split = folded(column).replace(_SPELLINGS)
    for row, cell in column[~split.isin(SHARES)].items():
        problems.add(row, f"{column.name} is {cell!r}, not train, val or test")
    if patients is not None:
        rows = pd.DataFrame({"patient": patients, "split": split})[split.isin(SHARES) & (patients != "")]
        for patient, own in rows[rows.groupby("patient")["split"].transform("nunique") > 1].groupby("patient"):
            places = listing(f"{name} in row {row}" for row, name in own["split"].items())
            problems.add(own.index[0], f"patient {patient!r} is in more than one split: {places}")
    return split.to_numpy(str)


def split_by_patient(patients: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Each row's split, stratified by the patient's highest label and group. The order of the rows does not matter.

    Dealing patients out in turn works for a stratum of any size, where scikit-learn's splitters refuse small ones.
    """
    rows = pd.DataFrame({"patient": patients, "label": labels, "group": groups})
    people = rows.groupby("patient").max().sample(frac=1, random_state=seed)
    people = people.sort_values(["label", "group"], kind="stable")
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
    """The rows of this share of each class's patients, and of one at least. A larger share holds every smaller one."""
    people = pd.Series(labels).groupby(patients).max().sample(frac=1, random_state=seed)
    classes = people.groupby(people)
    kept = classes.cumcount() < (share * classes.transform("size")).round().clip(lower=1)
    return kept[patients].to_numpy()
