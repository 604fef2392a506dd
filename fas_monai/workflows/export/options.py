"""The flags of `fas-monai export`."""

# ruff: noqa: RUF012 - pydantic copies a default list for each instance.

from typing import Annotated

from pydantic import Field

from fas_monai.core.flags import About, Flags, Values
from fas_monai.runs.finding import StatedFinding


class ExportOptions(Flags):
    finding: Annotated[
        StatedFinding,
        About("What the positive label means, as NAME, NAME,CODE or NAME,CODE,SCHEME. By default the run's."),
    ] = None
    onnx: Annotated[bool, About("Write an ONNX model too.")] = False
    groups: Annotated[Values, About("The attributes for the model card, as in audit. By default the run's.")] = []
    name: Annotated[
        Annotated[str, Field(pattern=r"^[\w .+-]{1,64}$")] | None,
        About("The model's name, for its card and its reports. By default that of the bundle that trained it."),
    ] = None
    version: Annotated[
        str, Field(pattern=r"^\d{1,6}\.\d{1,6}\.\d{1,6}$"), About("The model's version, as three numbers.")
    ] = "1.0.0"
