"""An export's `preprocessing` and `postprocessing`, for MONAI Deploy's own `MonaiBundleInferenceOperator`.

That operator hands over an array and not a file, and does not say where the bundle is. So these need no file.

    MonaiBundleInferenceOperator(
        self,
        app_context=app_context,
        bundle_path="model/models/model.ts",
        input_mapping=[IOMapping("image", Image, IOType.IN_MEMORY)],
        output_mapping=[IOMapping("pred", np.ndarray, IOType.IN_MEMORY)],
    )

`bundle_path` is the export's folder, or its `model.ts` under that name. `fas_monai` must be installed.

`image` is `Image(dcmread(path).pixel_array)`, or what `DICOMSeriesToVolumeOperator` gives for one photograph or one
volume. Its axes are rows, columns and channels, or B-scans, rows and columns. `pred` has each output's probability, or
NaN for an image that is ungradable or refused. The thresholds are in the export's `run.json`.

The operator sees no header and writes no report, so the application must:

- check the modality, invert MONOCHROME1, and scale values of fewer bits than their type to that type's range;
- keep two photographs of one series apart, and give a model of single B-scans one B-scan at a time;
- apply a grey image's window for a model of any 2D image, as `Image(kind_named("general").decode(path)[0])` does with
  `kind_named` from `fas_monai.images.kinds`.
"""

import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Identityd, MapTransform

from fas_monai.core.errors import InputError
from fas_monai.images.admission import OTHER_KIND, Admission, Verdict
from fas_monai.images.pixels import check_size, unit_range
from fas_monai.images.transforms import Preparation
from fas_monai.images.transforms.preparation import example_shape

logger = logging.getLogger(__name__)


def _decoded(image: MetaTensor, spatial_dims: int) -> np.ndarray:
    """Its values, channel first."""
    values, is_channel_first = image.detach().cpu().numpy(), image.meta.get("original_channel_dim") == 0
    if "row_pixel_spacing" in image.meta:  # The SDK has turned a volume from its series into columns, rows, frames.
        values = values.swapaxes(0, 2)
    if values.ndim > spatial_dims and len(values) == 1:  # The SDK stacks a series, even of one instance.
        values = values[0]
    check_size(values.shape)
    if values.ndim == spatial_dims:
        values = values[None]
    elif not is_channel_first:
        values = np.moveaxis(values, -1, 0)
    if values.ndim != spatial_dims + 1 or len(values) not in ((1, 3) if spatial_dims == 2 else (1,)):
        wanted = "rows, columns and 1 or 3 channels" if spatial_dims == 2 else "B-scans, rows and columns"
        raise InputError(f"its shape is {tuple(image.shape)}, and the model takes {wanted}")
    return values


class ArrayPreprocessing(Compose):
    """Admits the array under `image` and prepares it with `transforms`, as `deploy` does a file. It adds `status`.

    Args:
        input_shape: the network's.
        admission: the arguments of the model's `Admission`.
    """

    def __init__(self, transforms: list[Any], input_shape: Sequence[int], admission: dict[str, Any]) -> None:
        super().__init__([Identityd("image")])  # The operator passes a dictionary if the first transform takes one.
        self.preparation, self.input_shape = Preparation(transforms), input_shape
        self.admission = Admission(**admission)

    def _read(self, image: MetaTensor) -> tuple[Verdict, torch.Tensor | None]:
        try:
            values = _decoded(image, self.admission.kind.spatial_dims)
            if self.admission.kind.applies_window and len(values) == 1 and "SeriesInstanceUID" in image.meta:
                raise InputError("the SDK has not applied its window: hand over what the kind's `decode` gives")
            if as_stored := self.admission.as_stored:
                values = np.flip(values, tuple(np.flatnonzero(as_stored["flips"]) + 1))
            values = np.ascontiguousarray(values)
            measurements, _, retina = self.admission.kind.examine(unit_range(values))
            if (verdict := self.admission.judge(measurements)).reason:
                return verdict, None
            return verdict, self.preparation(unit_range(values, self.admission.fixed_scale), retina)
        except InputError as error:
            return Verdict("refused", str(error)), None

    def __call__(self, data: Mapping[Hashable, Any], *_: Any, **__: Any) -> dict[Hashable, Any]:  # type: ignore[override]
        verdict, prepared = self._read(data["image"])
        if prepared is None:  # The operator cannot skip an image, and an error would end the application.
            logger.warning("This image gets no probability. It is %s.", verdict)
            prepared = torch.zeros(example_shape(self.input_shape))
        return {**data, "image": MetaTensor(prepared.float()), "status": verdict.status}


class Probabilitiesd(MapTransform):
    """From calibrated logits to probabilities, which are NaN unless the image's `status` is ok.

    The export's TorchScript file has applied the outlier detector, and gives NaN for an image that it refuses.
    `caution` is logged once.
    """

    def __init__(self, keys: str, softmax: bool = False, caution: str = "") -> None:
        super().__init__(keys)
        self.softmax, self.caution = softmax, caution

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        if self.caution:
            logger.warning(self.caution)
            self.caution = ""
        for key in self.keys:
            logits = torch.as_tensor(data[key]).as_subclass(torch.Tensor).cpu().double()
            if data["status"] == "ok" and logits.isnan().all():
                logger.warning("This image gets no probability. It is %s.", OTHER_KIND)
            logits = logits if data["status"] == "ok" else logits * torch.nan
            result[key] = logits.softmax(-1) if self.softmax else logits.sigmoid()
        return result
