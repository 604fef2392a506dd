"""The flags of `evaluate.json` and `inference.json`."""

from typing import Annotated, Literal

from pydantic import Field

from fas_monai.flags import About, Place
from fas_monai.settings.common import LabelledSettings, Settings

Threshold = Annotated[
    Annotated[float, Field(ge=0, le=1)] | None,
    About("A probability at or above it is a positive decision.", default="The model's"),
]


class EvaluateSettings(LabelledSettings):
    eval_dir: Annotated[Place | None, About("The folder for the report.", default="`OUTPUT_DIR_eval`")] = None
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        About("The rows to score: `train`, `val`, `test` or `all`.", default="The test split, else `val`, else all"),
    ] = None
    threshold: Threshold = None


class InferenceSettings(Settings):
    predictions: Annotated[Place | None, About("The file to write.", default="`OUTPUT_DIR_inference.csv`")] = None
    threshold: Threshold = None
