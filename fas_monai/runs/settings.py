"""The flags of the bundles' configs."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fas_monai.data.manifest import Layout
from fas_monai.flags import Flags, Place, Replicates, Seed, Values
from fas_monai.networks.classifier import Design
from fas_monai.networks.names import resolve
from fas_monai.tables.columns import split_option

MAX_INPUT_VOXELS = 512**3


def _finding(value: Any) -> Any:
    if value is None or isinstance(value, dict):
        return value
    return dict(zip(("name", "code", "scheme"), split_option(value), strict=False))


def _joined(value: Any) -> Any:
    """A column for each eye. The command line delivers A,B as a tuple."""
    return ",".join(split_option(value)) if isinstance(value, (list, tuple)) else value


Columns = Annotated[str | None, BeforeValidator(_joined)]
Share = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(strict=True, ge=1)]


class Finding(BaseModel):
    """The disease that the positive label stands for."""

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="forbid")
    name: str
    code: str | None = None
    scheme: str = "SCT"


StatedFinding = Annotated[Finding | None, BeforeValidator(_finding)]


class _Settings(Flags):
    output_dir: Place
    manifest: Place | None
    dataset_dir: Place | None
    batch_size: Count
    num_workers: Annotated[int, Field(ge=0)]
    encoding: str | None = None


class _LabelledSettings(_Settings):
    image_column: Columns
    label_column: Columns
    patient_column: str | None
    split_column: str | None
    attribute: Values
    positive: Values
    unknown: Values
    replicates: Replicates
    negative: Values = Field(default_factory=list)
    ungradable: Values = Field(default_factory=list)
    known: Values = Field(default_factory=list)

    def layout(self) -> Layout:
        return Layout.of(dict(self))

    @model_validator(mode="after")
    def _root_needs_manifest(self) -> Self:
        if self.dataset_dir and not self.manifest:
            raise ValueError("--dataset_dir is the root of a manifest's paths: pass --manifest too.")
        return self


class RecipeFlags(Flags):
    """The flags on which a bundle's other defaults depend. They are read here as `TrainSettings` reads them."""

    manifest: Place | None
    backbone: str
    frozen: bool
    transfer_epochs: Count | None


class TrainSettings(_LabelledSettings):
    bundle: str
    spatial_dims: Literal[2, 3]
    finding: StatedFinding
    method: Literal["plain", "fas", "balance", "oversample", "adversarial", "transfer", "group_dro"]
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
    # A copy of a bundle may predate these keys, so each has a default.
    fas_beta_step: Annotated[float, Field(ge=0)] = 0.05
    fas_beta_bound: Annotated[float, Field(ge=0)] = 6.0
    fas_budget: Annotated[float, Field(ge=0, le=1)] = 1 / 3
    fas_balance: bool = True
    adversary_weight: Annotated[float, Field(ge=0)] = 1.0
    dro_step: Annotated[float, Field(ge=0)] = 0.01
    transfer_epochs: Count | None = None
    weight_decay: Annotated[float, Field(ge=0)] = 0.05
    frozen: bool = False
    hidden: Annotated[int, Field(ge=0, le=65536)] = 0
    preprocess: Literal["contrast", "colour"] | None = None
    views: Literal[1, 2, 4] = 1
    accumulate: Count = 1
    compile: bool = False
    repeatable: bool = False
    cache: bool = True
    cache_dir: Place | None = None
    train_fraction: Share = 1.0
    fraction_group: str | None = None
    report: bool = True
    save_features: bool = False

    def design(self) -> Design:
        return Design(self.image_size, self.preprocess or "contrast", self.frozen, self.hidden, views=self.views)

    def image_cache(self, own: Path) -> Path | None:
        """Phantoms are written anew for each run, so no other run could use theirs."""
        if not self.cache:
            return None
        return self.cache_dir / own.name if self.cache_dir and self.manifest else own

    @property
    def first_kept_epoch(self) -> int:
        """`transfer` keeps an epoch of its last stage, in which the groups' copies are trained."""
        if self.method != "transfer":
            return 1
        return self.epochs - (self.transfer_epochs or max(self.epochs // 3, 1)) + 1

    @model_validator(mode="after")
    def _fit_the_method(self) -> Self:
        key = "fas_budget" if self.method == "balance" else "hidden"
        if self.method not in ("plain", "fas", "oversample") and key not in self.model_fields_set:
            raise ValueError(f"This copy of the bundle has no --method {self.method}: get one with fas-monai bundle.")
        if self.method == "balance":
            self.fas_mode, self.fas_budget, self.fas_balance = "error", 0.0, True
        if self.method == "adversarial" and self.frozen and not self.hidden:
            raise ValueError("--method adversarial needs features that it can change: pass --hidden 128 with --frozen.")
        if self.method == "transfer" and self.first_kept_epoch < 2:
            raise ValueError("--method transfer needs 2 --epochs or more, and more than its --transfer_epochs.")
        return self

    @model_validator(mode="after")
    def _fit_the_backbone(self) -> Self:
        volume_network = resolve(self.backbone, self.spatial_dims)[0] == "volume"
        if volume_network and (self.pretrained or self.weights):
            raise ValueError("The 3D networks start from random weights: leave out --pretrained and --weights.")
        if self.weights and self.pretrained is False:
            raise ValueError("--weights and --pretrained false contradict each other.")
        if self.pretrained is None:
            self.pretrained = not volume_network and bool(self.manifest or self.weights)
        if self.spatial_dims == 3 and self.frozen and not volume_network:
            raise ValueError("A 2D backbone learns its own view of a volume, so it cannot be --frozen.")
        if self.spatial_dims == 3 and self.preprocess == "colour":
            raise ValueError("--preprocess colour is for fundus pictures.")
        if self.views > 1 and (self.spatial_dims == 3 or self.frozen):
            raise ValueError("--views is for fundus pictures, and not for a --frozen backbone.")
        natural = self.spatial_dims == 2 and self.frozen and self.pretrained
        self.preprocess = self.preprocess or ("colour" if natural else "contrast")
        return self

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if len(self.image_size) == 1:
            self.image_size *= self.spatial_dims
        if len(self.image_size) != self.spatial_dims or (self.spatial_dims == 2 and len(set(self.image_size)) > 1):
            raise ValueError("--image_size takes one number for a fundus picture, and one or three for a volume.")
        if math.prod(self.image_size) > MAX_INPUT_VOXELS:
            raise ValueError(f"--image_size {self.image_size} is over the limit of {MAX_INPUT_VOXELS:,} voxels.")
        if self.frozen and not self.cache:
            raise ValueError("A --frozen backbone trains on cached features: leave out --cache false.")
        if self.batch_size == 1 and max(self.image_size) < 64:
            raise ValueError("Batch normalisation needs --batch_size 2 or more at an --image_size under 64.")
        if self.specificity and self.sensitivity:
            raise ValueError("Pass --specificity or --sensitivity, not both: one threshold can be set for only one.")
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
    image_column: Columns
    predictions: Place | None
    threshold: Annotated[float, Field(ge=0, le=1)] | None
