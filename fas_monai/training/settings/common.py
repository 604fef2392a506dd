"""The flags that training, evaluation and inference share."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from fas_monai.core.flags import (
    About,
    Count,
    Encoding,
    Flags,
    KnownValues,
    NegativeLabels,
    PatientColumn,
    PositiveLabels,
    Replicates,
    ResolvedPath,
    UngradableLabels,
    UnknownValues,
    Values,
)
from fas_monai.core.text import split_option
from fas_monai.methods import load_plugins
from fas_monai.tables.manifest import Layout
from fas_monai.tables.patient_patterns import PatientPattern


def _joined(value: Any) -> Any:
    """A column for each eye. The command line delivers A,B as a tuple."""
    return ",".join(split_option(value)) if isinstance(value, (list, tuple)) else value


def _with_hashes(pattern: Any) -> Any:
    """MONAI respells each # in a config's text as ::."""
    return re.sub(r"(?<!\(\?)::", "#", pattern) if isinstance(pattern, str) else pattern


def _crossed(value: Any) -> str | None:
    """A,B is the cross A+B, as in `--attribute`."""
    return "+".join(split_option(value)) or None


ThresholdBy = Annotated[str | None, BeforeValidator(_crossed)]
Columns = Annotated[str | None, BeforeValidator(_joined)]
Plugins = Annotated[list[ResolvedPath], BeforeValidator(split_option)]
OF_THE_MACHINE: dict[str, Any] = {"affects_model": False, "private": True}


class _PluginFlag(Flags):
    plugin: Plugins


def load_plugin_flag(value: Any) -> None:
    """Register the methods of `--plugin`, which must be known before their own flags are read."""
    load_plugins(_PluginFlag(plugin=value).plugin)


class Settings(Flags):
    output_dir: Annotated[ResolvedPath, About("The run's folder.", default="`runs/BUNDLE`", **OF_THE_MACHINE)]
    manifest: Annotated[ResolvedPath | None, About("A table with a row for each image.", **OF_THE_MACHINE)] = None
    dataset_dir: Annotated[
        ResolvedPath | None, About("Where the images' paths start.", default="The manifest's folder", **OF_THE_MACHINE)
    ] = None
    encoding: Encoding = None
    image_column: Annotated[Columns, About("The column of paths, or one for each eye.", default="`image`")] = None
    batch_size: Annotated[Count, About("The images in a batch, for each process.")]
    num_workers: Annotated[
        int, Field(ge=0), About("The processes that read images.", default="4 on CUDA, else 0", affects_model=False)
    ]
    plugin: Annotated[Plugins, About("Python files that [add methods](adding-a-method.md).", **OF_THE_MACHINE)] = Field(
        []
    )


class LabelledSettings(Settings):
    label_column: Annotated[
        Columns, About("The column of labels, or one for each eye, or one for each finding.", default="`label`")
    ] = None
    patient_column: PatientColumn = None
    patient_pattern: Annotated[
        Annotated[PatientPattern, BeforeValidator(_with_hashes)] | None,
        About("A [regular expression](data.md#patients) whose first group, in an image's file name, is the patient."),
    ] = None
    split_column: Annotated[
        str | None,
        About("The column of train, val and test, or `none` for a new split.", default="Found by its values"),
    ] = None
    attribute: Annotated[Values, About("The groups, such as `sex`, `age:50:65` or `race+sex`.")] = Field([])
    positive: PositiveLabels = Field([])
    negative: NegativeLabels = Field([])
    ungradable: UngradableLabels = Field([])
    unknown: UnknownValues = Field([])
    known: KnownValues = Field([])
    eye_column: Annotated[
        str | None,
        About(
            "The column that says left or right.",
            default="Found by its name, or in the files' names",
            after_training=True,
        ),
    ] = None
    replicates: Replicates = 2000

    def layout(self) -> Layout:
        return Layout.of(dict(self))

    @model_validator(mode="after")
    def _root_needs_manifest(self) -> Self:
        if self.dataset_dir and not self.manifest:
            raise ValueError("--dataset_dir is the root of a manifest's paths: pass --manifest too.")
        return self
