"""The flags of `train.json`. Those of a method are in its own file."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from fas_monai.core.errors import InputError, listing
from fas_monai.core.flags import About, Count, ResolvedPath, Seed, Values
from fas_monai.core.text import split_option
from fas_monai.images.kinds import kind_named
from fas_monai.images.kinds.base import ImageKind
from fas_monai.methods import METHODS, Method, method_flags
from fas_monai.networks.classifier import Design
from fas_monai.networks.names import VOLUME_NETWORKS, resolve
from fas_monai.runs.finding import Finding, StatedFinding
from fas_monai.runs.migrations.records import with_image_kind
from fas_monai.tables.manifest import Layout
from fas_monai.tables.reading import NONE
from fas_monai.tables.tasks import REFERRING_TASKS, TASKS
from fas_monai.tables.units import Unit
from fas_monai.training.settings.common import OF_THE_MACHINE, LabelledSettings, ThresholdBy, load_plugin_flag

MAX_INPUT_VOXELS = 512**3


Share = Annotated[float, Field(gt=0, le=1)]


class TrainSettings(LabelledSettings):
    """Beside its fields, it holds the flags of its method. A field without a default has one in each bundle."""

    model_config = ConfigDict(extra="allow")

    bundle: str
    image_kind: str
    spatial_dims: Literal[2, 3]
    task: Annotated[
        Literal[*TASKS],  # type: ignore[valid-type]
        About("[What the model predicts](tasks.md): `binary`, `grades`, `classes` or `findings`."),
    ] = "binary"
    levels: Annotated[Values, About("The grades or the classes.", default="Those in the manifest")] = Field([])
    unit: Annotated[
        Unit, About("What the threshold and the audit count: each `image`, `eye` or `patient`.", after_training=True)
    ] = "image"
    refer: Annotated[
        Values,
        About(
            "Columns of [findings that refer](tasks.md#findings-that-refer), such as macular oedema. Each is a further "
            "output and may have empty cells. With `--task findings` it names some of them."
        ),
    ] = Field([])
    fields: Annotated[
        Count | None,
        About(
            "How many gradable images [clear an eye](tasks.md#from-images-to-an-answer).",
            default="One, or two beside an image without a result",
            after_training=True,
        ),
    ] = None
    folds: Annotated[
        Annotated[Count, Field(ge=2, le=20)] | None,
        About("[Cross-validates](tasks.md#cross-validation) by patient in this many folds, and ignores any split."),
    ] = None
    fold: Annotated[Count | None, About("Trains only this one of the folds, as an ordinary run.")] = None
    members: Annotated[
        Annotated[Count, Field(le=20)] | None,
        About("Trains [an ensemble](tasks.md#ensembles) of this many networks as one model.", default="One network"),
    ] = None
    finding: Annotated[
        StatedFinding,
        About(
            "What the positive label means, as `NAME`, `NAME,CODE` (SNOMED CT) or `NAME,CODE,SCHEME`. "
            "An export needs it, and takes it too.",
            after_training=True,
        ),
    ] = None
    method: Annotated[str, About("One of [the methods](#methods).")] = "fas"
    backbone: Annotated[str, About("The network, by [its name](training.md#backbones).")]
    volume: Annotated[
        Literal["3d", "slices", "channels"] | None,
        About(
            "[How the network sees a volume](oct.md#training-on-volumes): in `3d`, as `slices` that are pooled, or "
            "mapped to three `channels`.",
            default="`3d` for `resnet18` and `densenet121`, else `channels`",
        ),
    ] = None
    pretrained: Annotated[
        bool | None,
        About("Starts from published weights, which a 3D network inflates.", default="`true` with a manifest"),
    ] = None
    weights: Annotated[
        ResolvedPath | None,
        About(
            "A local copy of those weights: a file in timm's format, or a folder in that of `transformers`.",
            default="The Hugging Face hub's",
            **OF_THE_MACHINE,
        ),
    ] = None
    freeze_early: Annotated[bool, About("Keeps a pretrained 2D network's layers up to stride 4 as they are.")]
    frozen: Annotated[bool, About("Trains only a head, on cached features.")] = False
    hidden: Annotated[int, Field(ge=0, le=65536), About("The width of a hidden layer in the head.")] = 0
    image_size: Annotated[
        list[Annotated[int, Field(ge=32, le=2048)]],
        BeforeValidator(split_option),
        About("The network's input: one number, or `ROWS,COLUMNS` for a B-scan or `slices`, or three for a volume."),
    ]
    preprocess: Annotated[
        str | None,
        About(
            "A photograph's local `contrast`, or its own `colour`. A volume is cropped to its `retina`, or keeps its "
            "whole frame with `contrast`.",
            default="`colour` for a frozen pretrained backbone or any 2D image, `retina` for a volume, else `contrast`",
        ),
    ] = None
    views: Annotated[
        Literal[1, 2, 4],
        About(
            "The trained model averages its logits over 1, 2 or 4 rotations, and takes as many times as long. "
            "The epochs are validated on one.",
            after_training=True,
        ),
    ]
    epochs: Annotated[Count, About("The passes over the training split.")]
    learning_rate: Annotated[float, Field(gt=0), About("The peak of AdamW's one-cycle schedule.")]
    weight_decay: Annotated[float, Field(ge=0), About("AdamW's weight decay.")] = 0.05
    accumulate: Annotated[Count, About("Adds up the gradients of this many batches for each step.")] = 1
    val_interval: Annotated[Count, About("Validates every so many epochs, and after the last.")] = 1
    select_by: Annotated[
        Literal["auc", "es_auc", "worst_group_auc"],
        About("The validation metric that picks the epoch: `auc`, `es_auc` or `worst_group_auc`."),
    ] = "auc"
    specificity: Annotated[
        Share | None, About("What the threshold gives on the validation split.", default="0.90, except for grades")
    ] = None
    sensitivity: Annotated[Share | None, About("The same, in place of `--specificity`.", default="0.85 for grades")] = (
        None
    )
    sensitivity_floor: Annotated[
        Annotated[float, Field(gt=0, lt=1)] | None,
        About(
            "In place of those: the sensitivity that [every group has](audit.md#operating-points), with 95% confidence."
        ),
    ] = None
    threshold_by: Annotated[
        ThresholdBy,
        About(
            "An attribute of which [each group gets its own thresholds](tasks.md#a-threshold-for-each-group). "
            "Some laws restrict a decision that uses it.",
            after_training=True,
        ),
    ] = None
    train_fraction: Annotated[Share, About("Trains on this share of the patients.")] = 1.0
    fraction_group: Annotated[str | None, About("The one group that `--train_fraction` cuts.")] = None
    seed: Annotated[Seed, About("The same seed gives the same model on one CPU.")] = 0
    split_seed: Annotated[Seed, About("The seed of a new split.")] = 0
    amp: Annotated[
        bool | None,
        About(
            "Mixed precision in training. It is refused in 3D on a CPU, where it gives NaN gradients.",
            default="On CUDA, and in 2D on a CPU with bfloat16",
        ),
    ] = None
    compile: Annotated[
        bool, About("Trains through `torch.compile`. On a CPU it needs a C++ compiler.", affects_model=False)
    ] = False
    repeatable: Annotated[
        bool, About("Takes deterministic kernels on a GPU, in place of the fastest.", affects_model=False)
    ] = False
    cache: Annotated[bool, About("Keeps the prepared images on the disk.", affects_model=False)] = True
    cache_dir: Annotated[
        ResolvedPath | None,
        About(
            "A place for [the cache](training.md#the-cache) that runs share.",
            default="`OUTPUT_DIR/cache`",
            **OF_THE_MACHINE,
        ),
    ] = None
    report: Annotated[bool, About("Writes the audit, the curves and the contact sheet.", affects_model=False)] = True
    save_features: Annotated[
        bool, About("Writes `features.npy`, the last layer's input for each test image.", affects_model=False)
    ] = False
    overwrite: Annotated[
        bool, About("Replaces the run in `--output_dir`, and never a file that no run wrote.", affects_model=False)
    ] = False

    def __init__(self, **flags: Any) -> None:
        flags = with_image_kind(flags)
        load_plugin_flag(flags.get("plugin"))
        if (name := str(flags.get("method", "fas"))) not in METHODS:
            raise InputError(f"--method is {name!r}: not one of {listing(METHODS, most=30)}. --plugin adds your own.")
        if taken := method_flags() & set(type(self).model_fields):
            raise InputError(f"A method has the flag --{min(taken)}, which every run has already: rename it.")
        if strangers := set(flags) - set(type(self).model_fields) - method_flags():
            raise InputError(f"There is no flag --{min(strangers)}.")
        # A bad value is refused under any method, and only the chosen method's flags are kept.
        methods = {key: kind(**{f: flags[f] for f in kind.model_fields if f in flags}) for key, kind in METHODS.items()}
        super().__init__(**{key: flags[key] for key in flags if key not in method_flags()}, **dict(methods[name]))

    @property
    def kind(self) -> ImageKind:
        return kind_named(self.image_kind)

    def layout(self) -> Layout:
        return Layout.of(dict(self), self.kind.has_eyes)

    @property
    def training_method(self) -> Method:
        return METHODS[self.method](**self.model_extra or {})

    @property
    def member_seeds(self) -> range:
        """Ensembles of one size and different `seed` share none."""
        count = self.members or 1
        return range(self.seed * count, (self.seed + 1) * count)

    def design(self) -> Design:
        preprocess = self.preprocess or "contrast"
        return Design(self.image_size, preprocess, self.frozen, self.hidden, views=self.views, volume=self.volume)

    def image_cache(self, default: Path) -> Path | None:
        """Phantoms are written anew for each run, so no other run could use theirs."""
        if not self.cache:
            return None
        return self.cache_dir / default.name if self.cache_dir and self.manifest else default

    @model_validator(mode="after")
    def _fit_the_kind(self) -> Self:
        kind = self.kind
        if self.spatial_dims != kind.spatial_dims:
            raise ValueError(f"This bundle is for {kind.plural}, whose 'spatial_dims' is {kind.spatial_dims}.")
        if self.preprocess not in (None, *kind.preprocess_options):
            options = " or ".join(kind.preprocess_options)
            raise ValueError(f"--preprocess {self.preprocess} is not for {kind.plural}: use {options}.")
        if self.volume and kind.spatial_dims != 3:
            raise ValueError(f"--volume is not for {kind.plural}.")
        if self.volume == "slices" and self.preprocess not in (None, "retina"):
            raise ValueError("--volume slices crops each B-scan to its retina: it needs --preprocess retina.")
        if self.views > 1 and not kind.can_rotate:
            raise ValueError(f"--views is not for {kind.plural}, which cannot be rotated.")
        return self

    @model_validator(mode="after")
    def _fit_the_backbone(self) -> Self:
        volume_network = resolve(self.backbone, self.spatial_dims, self.volume)[0] == "volume"
        if self.volume == "3d" and not volume_network:
            raise ValueError(f"--volume 3d takes --backbone {' or '.join(VOLUME_NETWORKS)}.")
        if self.weights and self.pretrained is False:
            raise ValueError("--weights and --pretrained false contradict each other.")
        if self.pretrained is None:
            # The OCT bundles ask for a 3D network's weights. A copy of one in format 4 does not.
            self.pretrained = bool(self.weights or (self.manifest and not volume_network))
        if self.spatial_dims == 3 and self.frozen and not volume_network and self.volume != "slices":
            raise ValueError("A learned map to channels cannot be --frozen: pass --volume slices.")
        if self.views > 1 and self.frozen:
            raise ValueError("--views is not for a --frozen backbone.")
        options = ("retina",) if self.volume == "slices" else self.kind.preprocess_options
        keeps_colours = "colour" in options and self.frozen and self.pretrained
        self.preprocess = self.preprocess or ("colour" if keeps_colours else options[0])
        return self

    @model_validator(mode="after")
    def _fit_the_members(self) -> Self:
        if self.members == 1:
            self.members = None  # It is the run without the flag, also by its name in a study.
        if self.members and METHODS[self.method].wrap is not Method.wrap:
            raise ValueError(
                f"--members is not for --method {self.method}, which wraps the network in a model of its own."
            )
        if self.member_seeds[-1] >= 2**32:
            raise ValueError(f"With --members {self.members}, --seed must be below {2**32 // len(self.member_seeds)}.")
        return self

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        axes = 2 if self.volume == "slices" else self.spatial_dims
        if len(self.image_size) == 1:
            self.image_size *= axes
        if self.volume == "slices" and len(self.image_size) != axes:
            raise ValueError("--volume slices keeps every B-scan: give their --image_size as ROWS,COLUMNS.")
        is_square = self.spatial_dims == 2 and self.kind.is_square
        if len(self.image_size) != axes or (is_square and len(set(self.image_size)) > 1):
            counts = "one number" if is_square else f"one number or {self.spatial_dims}"
            raise ValueError(f"--image_size takes {counts} for {self.kind.plural}.")
        if math.prod(self.image_size) > MAX_INPUT_VOXELS:
            raise ValueError(f"--image_size {self.image_size} is over the limit of {MAX_INPUT_VOXELS:,} voxels.")
        if self.frozen and not self.cache:
            raise ValueError("A --frozen backbone trains on cached features: leave out --cache false.")
        if self.batch_size == 1 and max(self.image_size) < 64:
            raise ValueError("Batch normalisation needs --batch_size 2 or more at an --image_size under 64.")
        targets = [f"--{name}" for name in ("specificity", "sensitivity", "sensitivity_floor") if getattr(self, name)]
        if len(targets) > 1:
            raise ValueError(f"Pass {targets[0]} or {targets[1]}, not both: one threshold can be set for only one.")
        if not targets:
            setattr(self, *TASKS[self.task].default_target)
        if self.refer and self.task not in REFERRING_TASKS:
            raise ValueError(f"--refer is for the tasks {listing(REFERRING_TASKS)}.")
        if self.threshold_by and self.threshold_by.casefold() == NONE:
            self.threshold_by = None
        if self.threshold_by and TASKS[self.task].is_exclusive:
            raise ValueError(f"--threshold_by is not for --task {self.task}, where the most probable class decides.")
        if (self.fold or 0) > (self.folds or 0):
            raise ValueError("--fold is one of the --folds, from 1 on.")
        self.training_method.check(self.epochs, trains_features=not self.frozen or self.hidden > 0)
        if not self.manifest:
            self.attribute = self.attribute or ["group"]
            self.finding = Finding(name="synthetic lesions")
        return self
