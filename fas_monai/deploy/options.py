"""The flags of `fas-monai deploy`, and those that `serve` shares with it."""

from typing import Annotated

from pydantic import Field

from fas_monai.core.flags import About, Device, Flags, ResolvedPath

Threshold = Annotated[
    float | None,
    Field(ge=0, le=1),
    About("A probability at or above it is a positive decision. By default it is the model's own."),
]
Group = Annotated[
    str | None,
    About("For a model of --threshold_by, the part of the group that no DICOM header gives, as in site=NAME."),
]
FieldsPerEye = Annotated[
    int | None,
    Field(ge=1),
    About("How many gradable images clear an eye, or a study without eyes. By default it is the model's number."),
]


class DeployOptions(Flags):
    input: Annotated[
        ResolvedPath, About("The folder of DICOM files, at any depth and with any names. It is never changed.")
    ]
    threshold: Threshold = None
    group: Group = None
    fields: FieldsPerEye = None
    device: Device = None
