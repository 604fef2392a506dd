"""Files of tensors, written whole and read without running any code."""

from pathlib import Path
from typing import Any

import torch

from fas_monai.core.errors import InputError
from fas_monai.core.files import replacing


def save_tensors(content: dict[str, Any], path: Path) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.save(content, file)


def load_tensors(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file raises one of many types.
        raise InputError(
            f"{path} is missing or damaged, or holds more than tensors ({type(error).__name__})."
        ) from error
