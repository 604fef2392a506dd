"""The flags of `fas-monai adapt`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from fas_monai.core.flags import About, Count, Device, ResolvedPath, Seed
from fas_monai.tables.units import Unit
from fas_monai.training.settings.common import LabelledSettings, ThresholdBy

Share = Annotated[float, Field(gt=0, lt=1)] | None


class AdaptOptions(LabelledSettings):
    output_dir: ClassVar[None] = None  # type: ignore[assignment,misc]  # The command's --out takes its place.
    plugin: ClassVar[None] = None  # type: ignore[assignment,misc]  # No model that needs one can be adapted.
    manifest: Annotated[ResolvedPath, About("A table with a row for each labelled local image.")]
    batch_size: Annotated[Count, About("The images in a batch.")] = 16
    num_workers: Annotated[int, Field(ge=0), About("The processes that read images.")] = 0
    split: Annotated[
        Literal["all"] | None,
        About("With all, learn from every row. By default, test rows are kept back for the report."),
    ] = None
    sensitivity: Annotated[
        Share, About("A floor, such as 0.85, that the threshold is to meet in new patients with 95% confidence.")
    ] = None
    specificity: Annotated[Share, About("What the threshold is to give on these patients, with no promise.")] = None
    threshold_by: Annotated[
        ThresholdBy,
        About("An attribute of which each group gets its own thresholds, or none. By default the model's."),
    ] = None
    unit: Annotated[
        Unit | None, About("What the threshold and the report count: image, eye or patient. By default the model's.")
    ] = None
    seed: Annotated[Seed, About("The seed of the folds.")] = 0
    device: Device = None

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if self.sensitivity and self.specificity:
            raise ValueError("One threshold can meet --sensitivity or --specificity. Pass one of them.")
        return self
