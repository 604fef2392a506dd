"""A table of ours, which a user may have saved again with more columns."""

from collections.abc import Sequence
from pathlib import Path

from fas_monai.errors import InputError
from fas_monai.tables.reading import Table, read_table


def read_edited(path: Path, columns: Sequence[str], needed: Sequence[str]) -> Table:
    """It has all our `columns`, spelt our way. Those that are not `needed` may have been absent, and are then empty."""
    table = read_table(path, columns)
    if table.frame.columns.has_duplicates:
        raise InputError(f"{path} has several columns with one name, or with none. Give each a name of its own.")
    frame = table.frame.rename(columns={table.column(name).name: name for name in needed})
    frame = frame.rename(columns={table.find(name): name for name in columns})
    return Table(frame.assign(**{name: "" for name in columns if name not in frame}), table.source, table.header)
