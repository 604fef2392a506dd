"""The flags of `fas-monai study`."""

from typing import Annotated

from pydantic import Field

from fas_monai.core.flags import About, Flags, ResolvedPath


class StudyOptions(Flags):
    data: Annotated[
        ResolvedPath | None, About("Where the study's relative paths start. By default that is the file's folder.")
    ] = None
    workers: Annotated[
        Annotated[int, Field(ge=1, le=256)] | None,
        About("Runs side by side. By default one for each GPU, or for each core if every backbone is frozen."),
    ] = None
    dry_run: Annotated[bool, About("Check the grid and list its runs, and train nothing.")] = False
