"""Batches of tensors, and their files, which are written whole and read without running any code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from fas_monai.core.errors import InputError
from fas_monai.core.files import replacing


def padded(images: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Volumes, channel first, each with as many B-scans as the longest. The added ones are NaN."""
    if images[0].ndim != 4:
        return list(images)
    most = max(image.shape[1] for image in images)
    return [
        F.pad(image, (0, 0, 0, 0, 0, most - image.shape[1]), value=torch.nan) if image.shape[1] < most else image
        for image in images
    ]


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
