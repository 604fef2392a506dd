"""What a table of predictions says of itself: which images have no result, and whether the model is synthetic."""

import numpy as np
import pandas as pd

from fas_monai.tables.cells import folded
from fas_monai.tables.reading import Table

# A run writes the first name of each pair if the user's manifest has taken the second.
STATUS_COLUMNS = ("image_status", "status")
NOTE_COLUMNS = ("model_note", "note")
SYNTHETIC = "SYNTHETIC data: the results say nothing about patients"

# The reasons for which an image is kept out of a report, though the model would score it.
SEEN_IMAGE = "the model was trained or tuned on this image"
SEEN_PATIENT = "the model was trained or tuned on this patient"
COPY = "it is a copy of another patient's image"
EXCLUDING = (SEEN_IMAGE, SEEN_PATIENT, COPY)


def read_status(table: Table, score: pd.Series) -> np.ndarray | None:
    """Each row's `ok`, `ungradable`, `refused` or `excluded` for one of those reasons, or None if no column says that.

    A column that has other words, or that withholds a row which has a score, is about something else.
    """
    name = next(filter(None, map(table.find, STATUS_COLUMNS)), None)
    if name is None:
        return None
    cells = table.column(name)
    status = folded(cells).str.extract(r"^(ok|ungradable|refused)\b")[0]
    withheld = status != "ok"
    if status.isna().any() or not folded(score[withheld]).isin(["", "na", "nan"]).all():
        return None
    is_ours = withheld.any() or cells.str.startswith("ok").all()
    status[cells.isin([f"refused: {reason}" for reason in EXCLUDING])] = "excluded"
    return status.to_numpy(str) if is_ours else None


def is_synthetic(table: Table) -> bool:
    columns = [table.column(name) for name in NOTE_COLUMNS if table.find(name)]
    return any("SYNTHETIC" in str(cell) for column in columns for cell in column.unique())


def marked_synthetic(rows: pd.DataFrame) -> pd.DataFrame:
    """The table with a `note` in each row that says so, after what the note said before."""
    notes = rows["note"] if "note" in rows else [""] * len(rows)
    return rows.assign(note=[f"{note}; {SYNTHETIC}" if note else SYNTHETIC for note in notes])
