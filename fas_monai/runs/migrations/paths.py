"""The import paths by which the configs and records of format 4 name our classes."""

import json
import re
from typing import Any

MOVED = {
    "fas_monai.bundle": "fas_monai.training.bundle",
    "fas_monai.datasets": "fas_monai.training.datasets",
    "fas_monai.processes": "fas_monai.core.processes",
    "fas_monai.runs.Evaluation": "fas_monai.workflows.scoring.Evaluation",
    "fas_monai.runs.Inference": "fas_monai.workflows.scoring.Inference",
    "fas_monai.transforms": "fas_monai.images.transforms",
}
_OLD_PATH = re.compile(rf"\b({'|'.join(map(re.escape, MOVED))})\b")


def with_todays_paths(stored: Any) -> Any:
    """A copy of a config, or of a part of one.

    >>> with_todays_paths({"_target_": "fas_monai.transforms.PrepareRetinad"})
    {'_target_': 'fas_monai.images.transforms.PrepareRetinad'}
    """
    return json.loads(_OLD_PATH.sub(lambda found: MOVED[found[0]], json.dumps(stored)))


def moved_from(package: str) -> dict[str, str]:
    """Where the package's former names are now. MONAI reads a stored config itself, and looks them up there."""
    return {old.rpartition(".")[2]: new for old, new in MOVED.items() if old.rpartition(".")[0] == package}
