"""A table with a column for each eye, as one with a row for each image."""

import re

import pandas as pd

from fas_monai.errors import InputError
from fas_monai.tables.columns import split_option
from fas_monai.tables.reading import Table, column_key


def columns_for_eyes(table: Table, option: str) -> list[str]:
    """The several columns that a flag names, or none if it names one."""
    return names if table.find(option) is None and len(names := split_option(option)) > 1 else []


def _eye(column: str) -> str:
    for side, words in (("left", "left|(?<![a-z])(os|le|l)(?![a-z])"), ("right", "right|(?<![a-z])(od|re|r)(?![a-z])")):
        if re.search(words, column.casefold()):
            return side
    return column


def image_rows(table: Table, image_column: str, label_column: str = "") -> tuple[Table, str]:
    """The table with a row for each image, and its column of images. Each row keeps its number.

    The columns for the eyes become `image` and `eye`, and their labels `label`. An empty cell is an absent eye.
    A table that already has this form stays as it is.
    """
    images, labels = columns_for_eyes(table, image_column), columns_for_eyes(table, label_column)
    if not images:
        return table, image_column
    if table.find("image") and not any(map(table.find, images)):
        return table, "image"
    if labels and len(labels) != len(images):
        raise InputError("--label_column must name one column, or one for each of --image_column in the same order.")
    sources = {"image": images} | ({"label": labels} if labels else {})
    replaced = set(map(column_key, ["eye", *sources, *images, *labels]))
    shared = table.frame.loc[:, [column_key(name) not in replaced for name in table.frame.columns]]
    eyes = [
        shared.assign(**{name: table.column(own[place]) for name, own in sources.items()}, eye=_eye(column))
        for place, column in enumerate(images)
    ]
    if len(images) == 2 and labels and [*map(_eye, labels)] == [*map(_eye, images)][::-1]:
        raise InputError("--label_column names the eyes in another order than --image_column does.")
    rows = pd.concat(eyes).sort_index(kind="stable")
    rows = rows[rows["image"] != ""].astype(object)
    if rows.empty:
        raise InputError(f"{table.source} names no image in {image_column}.")
    return Table(rows, table.source, list(rows.columns)), "image"
