"""A table with a column for each eye, as one with a row for each image."""

import pandas as pd

from fas_monai.core.errors import InputError
from fas_monai.core.text import split_option
from fas_monai.tables.eyes import side_of_column
from fas_monai.tables.reading import Table, column_key


def columns_for_eyes(table: Table, option: str) -> list[str]:
    """The several columns that a flag names, or none if it names one."""
    return names if table.find(option) is None and len(names := split_option(option)) > 1 else []


def _sides(images: list[str], labels: list[str]) -> list[str | None]:
    """The eye of each column of images. The columns of labels must not contradict them."""
    sides = [side_of_column(name) for name in images]
    if None in sides:
        raise InputError(
            f"--image_column takes several columns only if each is one eye's, and '{images[sides.index(None)]}' names "
            "neither eye. Name one column. If these are eyes, rename them, as in image_left and image_right."
        )
    if labels and len(labels) != len(images):
        raise InputError("--label_column must name one column, or one for each of --image_column in the same order.")
    for image, side, label in zip(images, sides, labels, strict=False):
        if side_of_column(label) not in (side, None):
            raise InputError(
                f"--label_column names the eyes in another order than --image_column does: '{image}' is the {side} "
                f"eye, and '{label}' is not."
            )
    return sides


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
    # The table's spelling of a name may show its words, as in imageOD, where the flag's does not.
    images, labels = ([str(table.column(name).name) for name in names] for names in (images, labels))
    sides = _sides(images, labels)
    sources = {"image": images} | ({"label": labels} if labels else {})
    replaced = set(map(column_key, ["eye", *sources, *images, *labels]))
    shared = table.frame.loc[:, [column_key(name) not in replaced for name in table.frame.columns]]
    eyes = [
        shared.assign(**{name: table.column(columns[index]) for name, columns in sources.items()}, eye=side)
        for index, side in enumerate(sides)
    ]
    rows = pd.concat(eyes).sort_index(kind="stable")
    rows = rows[rows["image"] != ""].astype(object)
    if rows.empty:
        raise InputError(f"{table.source} names no image in {image_column}.")
    return Table(rows, table.source, list(rows.columns)), "image"
