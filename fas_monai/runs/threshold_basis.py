"""On what a model of B-scans had its threshold chosen. The highest of many B-scans lies above a single one."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from fas_monai.core.errors import InputError

TOO_FEW_B_SCANS = "it has too few B-scans to be cleared by a threshold that was chosen on volumes"


class ThresholdBasis(BaseModel):
    """The threshold suits an image with over half the `fewest_b_scans`, and under twice the `most_b_scans`."""

    model_config = ConfigDict(frozen=True)

    images: Literal["single B-scans", "volumes"] = "single B-scans"
    fewest_b_scans: int = 1
    most_b_scans: int = 1

    @classmethod
    def of(cls, counts: Collection[int]) -> Self:
        """From the number of B-scans in each image that chooses a threshold."""
        if max(counts) == 1:
            return cls(images="single B-scans", fewest_b_scans=1, most_b_scans=1)  # A record leaves out what is unset.
        if singles := sum(count == 1 for count in counts):
            raise InputError(
                f"The manifest has single B-scans ({singles:,}) and volumes ({len(counts) - singles:,}), and no one "
                "threshold suits both. Adapt a model to each."
            )
        return cls(images="volumes", fewest_b_scans=min(counts), most_b_scans=max(counts))

    def is_too_high_for(self, count: int) -> bool:
        return 2 * count <= self.fewest_b_scans

    def is_too_low_for(self, count: int) -> bool:
        return count >= 2 * self.most_b_scans

    @property
    def text(self) -> str:
        counts = " to ".join(map(str, dict.fromkeys([self.fewest_b_scans, self.most_b_scans])))
        return f"volumes of {counts} B-scans" if self.images == "volumes" else self.images

    @property
    def sentence(self) -> str:
        return f"The model's threshold was chosen on {self.text}."

    @property
    def too_low(self) -> str:
        """The warning for a volume that `is_too_low_for`."""
        return (
            f"The model's threshold was chosen on {self.text}, so it refers {'larger ' * (self.images == 'volumes')}"
            "volumes more often than it was meant to. fas-monai adapt sets one from labelled volumes."
        )
