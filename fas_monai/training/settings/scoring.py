"""The flags of `evaluate.json` and `inference.json`."""

from typing import Annotated, Literal

from pydantic import Field

from fas_monai.core.flags import About, ResolvedPath
from fas_monai.tables.units import Unit
from fas_monai.training.settings.common import LabelledSettings, Settings

Threshold = Annotated[
    Annotated[float, Field(ge=0, le=1)] | None,
    About("It replaces the main finding's [threshold](tasks.md#the-threshold).", default="The model's"),
]


class EvaluateSettings(LabelledSettings):
    task: Annotated[
        Literal["binary"] | None,
        About(
            "With `binary`, a model of grades is audited on labels that only say whether to refer.", default="The run's"
        ),
    ] = None
    unit: Annotated[
        Unit | None, About("What the audit counts: each `image`, `eye` or `patient`.", default="The run's")
    ] = None
    eval_dir: Annotated[ResolvedPath | None, About("The folder for the report.", default="`OUTPUT_DIR_eval`")] = None
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        About("The rows to score: `train`, `val`, `test` or `all`.", default="The test split, else `val`, else all"),
    ] = None
    threshold: Threshold = None


class InferenceSettings(Settings):
    predictions: Annotated[ResolvedPath | None, About("The file to write.", default="`OUTPUT_DIR_inference.csv`")] = (
        None
    )
    threshold: Threshold = None
