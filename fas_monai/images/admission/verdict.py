"""The one decision on an image, for the test split, evaluation, inference and deployment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from fas_monai.core.errors import listing
from fas_monai.images.admission.examination import Examination, ImageMeasurements, examine
from fas_monai.images.decode import AsStored
from fas_monai.images.kinds import kind_of
from fas_monai.tables.status import SEEN_IMAGE

if TYPE_CHECKING:
    from fas_monai.images.kinds.base import ImageKind


class Verdict(NamedTuple):
    """An `ungradable` image is too poor to score and calls for a retake. A `refused` one is of another kind."""

    status: Literal["ok", "ungradable", "refused"] = "ok"
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}" if self.reason else self.status


SEEN = Verdict("refused", SEEN_IMAGE)
OTHER_KIND = Verdict("refused", "it is unlike the images that the model was trained on")


@dataclass(frozen=True)
class Admission:
    """What one model takes.

    Args:
        image_size: the network's input.
        appearance: what `describe` gave for its training images. It is empty where they are not known.
        as_stored: for a model that reads NIfTI without its affine.
        image_kind: its name. The configs of an earlier release's export leave it out.
    """

    image_size: Sequence[int]
    appearance: dict[str, Any]
    as_stored: AsStored | None = None
    image_kind: str | None = None

    @property
    def kind(self) -> "ImageKind":
        return kind_of(self.image_kind, len(self.image_size))

    @property
    def b_scans(self) -> int:
        """How many a whole volume is expected to have."""
        return self.appearance.get("smallest", self.image_size)[0]

    @property
    def fixed_scale(self) -> bool:
        """Whether the model learned from images that were decoded with `fixed_scale`."""
        return self.appearance.get("fixed_scale", False)

    @property
    def modalities(self) -> list[str]:
        """Those of its DICOM training images, for a kind that leaves them to each model. With none it takes any."""
        return self.appearance.get("modalities", [])

    def with_modalities(self, modalities: Sequence[str]) -> "Admission":
        return replace(self, appearance=self.appearance | {"modalities": list(modalities)})

    def other_modality(self, modality: str) -> str:
        """Why the model refuses this modality, if it does. A file that is not DICOM has none."""
        if not (modality and self.modalities) or modality in self.modalities:
            return ""
        return f"wrong modality: it is {modality}, and the model was trained on {listing(self.modalities)}"

    def read(self, paths: Sequence[Path]) -> tuple[Verdict, Examination]:
        found = examine(paths, self.kind, self.as_stored)
        return self.judge(found.measurements), found

    def judge(self, measurements: ImageMeasurements) -> Verdict:
        if measurements.problem:
            return Verdict("refused", measurements.problem)
        if reason := self.other_modality(measurements.modality):
            return Verdict("refused", reason)
        if measurements.angiogram and not self.appearance.get("has_angiograms"):
            return Verdict("refused", "it is an angiogram, and the model was not trained on those")
        return next(self.kind.faults(measurements, self), Verdict())
