"""The flags of the bundles' configs."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fas_monai.data.manifest import Layout
from fas_monai.flags import Flags, Place, Replicates, Seed, Values
from fas_monai.tables.columns import split_option


def _finding(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    return dict(zip(("name", "code", "scheme"), split_option(value), strict=False))


Share = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(strict=True, ge=1)]


class Finding(BaseModel):
    """The disease that the positive label stands for."""

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="forbid")
    name: str
    code: str | None = None
    scheme: str = "SCT"


class _Settings(Flags):
    output_dir: Place
    manifest: Place | None
    dataset_dir: Place | None
    batch_size: Count
    num_workers: Annotated[int, Field(ge=0)]


class _LabelledSettings(_Settings):
    image_column: str | None
    label_column: str | None
    patient_column: str | None
    split_column: str | None
    attribute: Values
    positive: Values
    unknown: Values
    replicates: Replicates

    def layout(self) -> Layout:
        return Layout(**{key: value for key in Layout.__annotations__ if (value := getattr(self, key))})

    @model_validator(mode="after")
    def _root_needs_manifest(self) -> Self:
        if self.dataset_dir and not self.manifest:
            raise ValueError("--dataset_dir is the root of a manifest's paths: pass --manifest too.")
        return self


class TrainSettings(_LabelledSettings):
    bundle: str
    spatial_dims: Literal[2, 3]
    finding: Annotated[Finding, BeforeValidator(_finding)]
    method: Literal["plain", "fas", "oversample"]
    fas_mode: Literal["error", "divergence", "released"]
    fas_c: Annotated[float, Field(ge=0, le=1)]
    fas_tau: Annotated[float, Field(gt=0)]
    backbone: str
    pretrained: bool | None
    weights: Place | None
    freeze_early: bool
    image_size: Annotated[list[Annotated[int, Field(ge=32, le=2048)]], BeforeValidator(split_option)]
    epochs: Count
    learning_rate: Annotated[float, Field(gt=0)]
    amp: bool | None
    seed: Seed
    split_seed: Seed
    select_by: Literal["auc", "es_auc", "worst_group_auc"]
    specificity: Share | None
    sensitivity: Share | None
    overwrite: bool

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if len(self.image_size) == 1:
            self.image_size *= self.spatial_dims
        if len(self.image_size) != self.spatial_dims or (self.spatial_dims == 2 and len(set(self.image_size)) > 1):
            raise ValueError("--image_size takes one number for a fundus picture, and one or three for a volume.")
        if self.batch_size == 1 and max(self.image_size) < 64:
            raise ValueError("Batch normalisation needs --batch_size 2 or more at an --image_size under 64.")
        if self.specificity and self.sensitivity:
            raise ValueError("Pass --specificity or --sensitivity, not both: one threshold can be set for only one.")
        if self.spatial_dims == 3 and (self.pretrained or self.weights):
            raise ValueError("The 3D networks start from random weights: leave out --pretrained and --weights.")
        if self.weights and self.pretrained is False:
            raise ValueError("--weights and --pretrained false contradict each other.")
        if self.pretrained is None:
            self.pretrained = self.spatial_dims == 2 and bool(self.manifest or self.weights)
        if not self.sensitivity:
            self.specificity = self.specificity or 0.9
        if not self.manifest:
            self.attribute = self.attribute or ["group"]
            self.finding = Finding(name="synthetic lesions")
        return self


class EvaluateSettings(_LabelledSettings):
    eval_dir: Place | None
    split: Literal["train", "val", "test", "all"] | None
    threshold: Annotated[float, Field(ge=0, le=1)] | None


class InferenceSettings(_Settings):
    image_column: str | None
    predictions: Place | None
    threshold: Annotated[float, Field(ge=0, le=1)] | None
