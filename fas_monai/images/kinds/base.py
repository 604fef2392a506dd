"""All that differs between kinds of image, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from fas_monai.core.errors import InputError
from fas_monai.images.admission import Admission, Examination, ImageMeasurements, Verdict
from fas_monai.images.decode import AsStored, decode
from fas_monai.images.headers import modality_of, sop_class_of
from fas_monai.images.kinds import IMPLIED_KINDS, KINDS

if TYPE_CHECKING:
    from torch import Tensor


class ImageKind(ABC):
    """A subclass registers itself under its `name`, which a bundle gives as `image_kind` and a run stores.

    A kind imports torch only inside `prepare`, so that the commands without a network start quickly.

    Attributes:
        channels: of the network's input.
        has_eyes: whether each image shows a left or a right eye. If not, none is sought in a table or a header, and a
            DICOM study is a visit.
        can_rotate: whether an image means the same when it is turned by 90 degrees, as `--views` needs.
        is_square: whether a 2D input has as many rows as columns. If not, `--image_size` may give both.
        preprocess_options: the values of `--preprocess` that `prepare` takes. The first is the default.
        quality_measure: the one of `examine`'s measures that `explain` takes for an image's quality, if any.
        template_bundle: the shipped bundle whose configs and metadata an export starts from.
        plural: the images in a model card, such as "fundus images".
        anatomy: what they show. It is the finding site of a DICOM report. With None, each image's header says.
        dicom_name: the images in the message that refuses a DICOM file of another kind.
        sop_classes: the DICOM storage classes that may hold such an image.
        modalities: the values of Modality that may. The first is the kind's proper one. With none, each model has
            those that it was trained on.
        applies_window: whether a grey DICOM image gets its rescale and its window.
        phantom_counts: the number of synthetic images in each split.
    """

    name: ClassVar[str]
    spatial_dims: ClassVar[Literal[2, 3]]
    channels: ClassVar[int]
    has_eyes: ClassVar[bool]
    can_rotate: ClassVar[bool] = False
    is_square: ClassVar[bool] = True
    preprocess_options: ClassVar[tuple[str, ...]] = ("contrast",)
    quality_measure: ClassVar[str | None]
    template_bundle: ClassVar[str]
    plural: ClassVar[str]
    anatomy: ClassVar[Code | None]
    dicom_name: ClassVar[str]
    sop_classes: ClassVar[tuple[uid.UID, ...]]
    modalities: ClassVar[tuple[str, ...]]
    applies_window: ClassVar[bool] = False
    phantom_counts: ClassVar[dict[str, int]] = {"train": 600, "val": 150, "test": 400}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KINDS[cls.name] = cls

    @property
    def is_implied(self) -> bool:
        """Whether earlier releases knew it by its `spatial_dims` alone. Its caches keep the keys that they had."""
        return IMPLIED_KINDS[self.spatial_dims] == self.name

    def check_header(self, header: Dataset) -> None:
        """Raise an `InputError` if a DICOM header says that the image is of another kind."""
        sop_class = sop_class_of(header)
        if sop_class and sop_class not in self.sop_classes:
            raise InputError(f"wrong modality: it is {sop_class.name}, and the model takes {self.dicom_name}")
        if self.modalities and modality_of(header) not in self.modalities:
            raise InputError(f"wrong modality: it is {header.Modality}, and the model takes {self.dicom_name}")

    def decode(
        self, source: str | Path | Sequence[Path], as_stored: AsStored | None = None, fixed_scale: bool = False
    ) -> np.ndarray:
        """The pixels, channel first. The arguments are those of `images.decode.decode`."""
        return decode(source, self.spatial_dims, as_stored, fixed_scale)

    @abstractmethod
    def examine(self, pixels: np.ndarray) -> Examination:
        """Measure a decoded image, without regard to any model."""

    def with_header(self, image: ImageMeasurements, header: Dataset) -> ImageMeasurements:
        """The measurements, with what the image's DICOM header adds to them."""
        return image

    def pigment(self, image: ImageMeasurements) -> float:
        """The score of `images.pigment`, or NaN for an image that has none."""
        return np.nan

    @abstractmethod
    def faults(self, image: ImageMeasurements, admission: Admission) -> Iterator[Verdict]:
        """Each reason for which a model refuses the image or finds it ungradable. The first is reported."""

    @abstractmethod
    def prepare(self, image: "Tensor", size: Sequence[int], preprocess: str, mask: np.ndarray | None) -> "Tensor":
        """The network's input, of shape (channels, *size). `mask` is the one that `examine` found, if it has run."""

    def white_level(self, appearance: dict[str, Any]) -> float:
        """The value that stands for white in the prepared images of a model whose training images look like this."""
        return 1.0

    @abstractmethod
    def preparation_text(self, size: str, preprocess: str) -> str:
        """What `prepare` does, in whole sentences for a model card."""

    @abstractmethod
    def phantom(self, rng: np.random.Generator, label: int, minority: bool) -> tuple[np.ndarray, np.ndarray]:
        """A synthetic image from 0 to 1 with any channels last, and what its lesions add to each pixel."""
