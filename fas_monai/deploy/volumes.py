"""What a deployment keeps of a volume that was scored B-scan by B-scan."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.deploy.origin import on_one_line, text_of
from fas_monai.deploy.schema import VolumeResult
from fas_monai.images.stacks import BScan
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.decisions.stacks import stack_columns
from fas_monai.runs.predictor import Result
from fas_monai.runs.stacks import ranges


class BScanCollector:
    """Takes from each B-scan, while it is decoded, all that a report may need. Any of them may turn out to decide.

    Attributes:
        checksums: the CRC-32 of each SOP instance's pixels by its UID, or of its file if those cannot be decoded.
        thumbnails: by the B-scan's number.
    """

    def __init__(self, name: Callable[[Path], str], thumbnail: Callable[[np.ndarray], bytes]) -> None:
        self._name, self._thumbnail, self._sources = name, thumbnail, dict[int, tuple[str, str, str]]()
        self.checksums, self.thumbnails = dict[str, int](), dict[int, bytes]()

    def add(self, scan: BScan) -> None:
        assert scan.header is not None
        uid = text_of(scan.header, "SOPInstanceUID")
        self._sources[scan.number] = self._name(scan.file), uid, text_of(scan.header, "SOPClassUID")
        if scan.pixels is None:
            self.checksums[uid] = zlib.crc32(scan.file.read_bytes())
        else:
            self.checksums[uid] = zlib.crc32(np.ascontiguousarray(scan.pixels).data, self.checksums.get(uid, 0))
            self.thumbnails[scan.number] = self._thumbnail(scan.pixels)

    @property
    def checksum(self) -> int | None:
        """The whole volume's, in whatever order its files came. It has none if no B-scan could be decoded."""
        return zlib.crc32(ascii(sorted(self.checksums.items())).encode()) if self.thumbnails else None

    @property
    def middle_thumbnail(self) -> bytes | None:
        return self.thumbnails[sorted(self.thumbnails)[len(self.thumbnails) // 2]] if self.thumbnails else None

    def result(self, result: Result, rule: DecisionRule) -> VolumeResult | None:
        """From a result that is `decided`. None if the volume has no probability."""
        stack, basis = result.stack, rule.chosen_on
        if result.logits is None or not (stack and stack.deciding and basis):
            return None
        file, uid, sop_class = self._sources[stack.deciding.number]
        return VolumeResult(
            b_scans=len(stack.scans),
            number=stack.deciding.number,
            file=on_one_line(file).strip(),
            uid=uid,
            sop_class=sop_class,
            frame=stack.deciding.frame,
            positive=ranges(stack.positive),
            withheld=ranges(scan.number for scan in stack.withheld),
            caution=basis.too_low * basis.is_too_low_for(len(stack.scans)),
        )


def volume_cells(result: Result, volume: VolumeResult | None) -> dict[str, Any]:
    """The columns that inference has for a volume, and the deciding instance's UID. A single image has none."""
    if not result.stack:
        return {}
    cells = pd.DataFrame(stack_columns([result]))
    row = {name: None if pd.isna(column[0]) else column.tolist()[0] for name, column in cells.items()}
    return row | {"deciding_file": volume and volume.file, "deciding_sop_instance_uid": volume and volume.uid}
