"""An unfinished run of format 3 began before images were admitted, and under other rules for tables."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class UnfinishedFormat3:
    """Such a run goes on with all its training images, and with its own split and groups.

    Args:
        rows: what it stored of each row, or nothing if that is lost.
        groups: the names of its groups.
    """

    rows: dict[str, list[Any]]
    groups: list[str]

    def keep_split_and_groups(self, manifest: Any, split: np.ndarray) -> np.ndarray:
        rows = self.rows
        if rows.get("label") != manifest.labels.tolist():
            return split
        # Today's groups may only merge those of then, or call them unknown.
        if len(set(zip(rows["group"], manifest.groups.codes, strict=True))) == len(set(rows["group"])):
            manifest.groups = replace(manifest.groups, codes=np.array(rows["group"]), names=self.groups)
        if manifest.table.find("split") or rows["split"] == split.tolist():
            return split
        manifest.split = None
        manifest.cautions.append("The run began with a split that ignored a patient or split column: train again.")
        return np.array(rows["split"])

    def digests(self, today: list[str], reframed: list[bool]) -> list[str]:
        """An image in a frame is cropped otherwise today, and is still the same image."""
        if len(then := self.rows.get("image", [])) != len(today):
            return today
        return [old if is_framed else new for old, new, is_framed in zip(then, today, reframed, strict=True)]
