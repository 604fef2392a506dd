"""The page of the docs that lists the bundles' flags and methods."""

import inspect
from collections.abc import Collection, Iterator
from fractions import Fraction
from typing import Any

from fas_monai.methods import METHODS
from fas_monai.training.settings import EvaluateSettings, InferenceSettings, TrainSettings

_HEADER = "| Flag | Default | Meaning |\n|---|---|---|"


def _default(field: Any) -> str:
    value = field.default
    if field.is_required():
        return "The bundle's"
    if isinstance(value, float):
        return f"{value:g}" if value == round(value, 4) else str(Fraction(value).limit_denominator(100))
    return "" if value in (None, []) else str(value) if type(value) is int else f"`{str(value).lower()}`"


def _rows(model: Any, without: Collection[str] = ()) -> Iterator[str]:
    for name, about in model.about().items():
        if about.help and name not in without:
            yield f"| `--{name}` | {about.default or _default(model.model_fields[name])} | {about.help} |"


def _scoring(model: Any) -> list[str]:
    shared = [name for name in model.model_fields if model.about()[name] == TrainSettings.about().get(name)]
    names = ", ".join(f"`--{name}`" for name in shared)
    return [f"It takes these flags of training: {names}. It adds:", "\n".join([_HEADER, *_rows(model, shared)])]


def flags_page() -> str:
    methods = [f"| `{name}` | {inspect.getdoc(method)} |" for name, method in METHODS.items()]
    of_methods = [row.replace(" | ", f" | `{name}` | ", 1) for name, method in METHODS.items() for row in _rows(method)]
    parts = [
        "# The bundles' flags",
        "`python -m fas_monai.training.bundle.generate` writes this page from the code.\n"
        "[Training](training.md) shows the "
        "commands, and [Your data](data.md) explains the flags of a manifest. Every config also takes `--device`,\n"
        "which is `cuda:0` where there is one, and otherwise `cpu`.",
        "## Training",
        "\n".join([_HEADER, *_rows(TrainSettings)]),
        "## Methods",
        "[The method](method.md) explains them, and [you can add your own](adding-a-method.md).",
        "\n".join(["| `--method` | What it does |\n|---|---|", *methods]),
        "\n".join(["| Flag | Method | Default | Meaning |\n|---|---|---|---|", *of_methods]),
        "## Evaluation",
        *_scoring(EvaluateSettings),
        "## Inference",
        *_scoring(InferenceSettings),
    ]
    return "\n\n".join(parts) + "\n"
