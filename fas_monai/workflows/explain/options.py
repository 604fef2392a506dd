"""The flags of `fas-monai explain`."""

# ruff: noqa: RUF012 - pydantic copies a default list for each instance.

from typing import Annotated

from pydantic import Field

from fas_monai.audit.options import Options
from fas_monai.core.flags import About, Device, ResolvedPath, Values


class ExplainOptions(Options):
    found_elsewhere = ("score", "label", "groups")  # A run's folder knows them.

    by: Annotated[Values, About("Columns in whose mix the groups may differ, such as grade or age:40:60.")] = []
    examples: Annotated[
        int, Field(ge=0, le=10), About("How many misses, and how many false alarms, the page shows for each group.")
    ] = 2
    training_images: Annotated[
        int, Field(ge=0), About("About how many training images of each group are read, for the tests on features.")
    ] = 600
    dataset_dir: Annotated[
        ResolvedPath | None, About("Where the run's image paths start, if the images have moved.")
    ] = None
    device: Device = None
