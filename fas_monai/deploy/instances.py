"""Each file of an input folder, as an image for the network or a reason why not."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydicom
import torch

from fas_monai.data.appearance import differences, is_featureless
from fas_monai.data.decode import decode, is_dicom, natural_order
from fas_monai.data.discovery import walk
from fas_monai.deploy.headers import check_kind, is_angiogram, read_eye
from fas_monai.deploy.model import ExportedModel
from fas_monai.errors import InputError

_FAINT = 0.02


@dataclass
class Instance:
    """One file on its way through the operators. Once it has a `refusal`, it never has a `probability`."""

    file: str
    header: pydicom.Dataset | None = None
    sop_instance_uid: str = ""
    eye: str = "unknown"
    identity: str = ""
    image: torch.Tensor | None = None
    probability: float | None = None
    refusal: str = ""
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def refusing(self, step: str) -> Iterator[None]:
        """Whatever is wrong with this file becomes its refusal, so that the others go on."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # pydicom would print the values that break the standard.
                yield
        except Exception as error:  # A damaged header raises one of many types, and only when a value is used.
            reason = " ".join(str(error).split())[:200]
            self.refusal = str(error) if isinstance(error, InputError) else f"{step} ({type(error).__name__}: {reason})"
            self.image = self.probability = None


def list_files(root: Path) -> list[Path]:
    """Every file, and every folder that cannot be opened."""
    found = [file for _, files in walk(root, hidden=True) for file in files]
    if not found:
        raise InputError(f"There are no files under {root}.")
    return sorted(found, key=natural_order)


def _header(path: Path, *tags: str) -> pydicom.Dataset:
    if not path.is_file():
        raise InputError("it cannot be opened as a file")
    if not is_dicom(path):
        raise InputError("it is not a DICOM file")
    return pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(tags) or None)


def _identity(header: pydicom.Dataset, pixels: np.ndarray) -> str:
    who = [str(header.get(keyword)) for keyword in ("PatientID", "StudyInstanceUID", "SOPInstanceUID")]
    return ascii((who, read_eye(header), zlib.crc32(np.ascontiguousarray(pixels).data)))


class Reader:
    def __init__(self, root: Path, model: ExportedModel) -> None:
        self.root, self.model, self.paths = root, model, list_files(root)
        holders: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            with Instance("").refusing(""):
                holders[str(_header(path, "SOPInstanceUID").SOPInstanceUID)].append(path)
        self._clashes = {uid for uid, paths in holders.items() if len(paths) > 1 and self._differ(paths)}

    def _differ(self, paths: list[Path]) -> bool:
        identities = set()
        for path in paths:
            with Instance("").refusing(""):
                identities.add(_identity(_header(path), decode(path, self.model.spatial_dims)))
        return len(identities) > 1

    def read(self, path: Path) -> Instance:
        model = self.model
        instance = Instance(path.relative_to(self.root).as_posix().encode(errors="backslashreplace").decode())
        with instance.refusing("it cannot be read"):
            instance.header = header = _header(path)
            instance.sop_instance_uid, instance.eye = str(header.get("SOPInstanceUID", "")), read_eye(header)
            check_kind(header, model.spatial_dims)
            if instance.sop_instance_uid in self._clashes:
                raise InputError("another image has the same SOP Instance UID, so a report could be taken for either")
            pixels = decode(path, model.spatial_dims)
            featureless = is_featureless(pixels)
            if featureless and pixels.reshape(len(pixels), -1).std(axis=1).max() < _FAINT:
                raise InputError("the picture is blank")
            instance.image = model.prepare({"image": torch.from_numpy(pixels)})["image"]
            instance.identity = _identity(header, pixels)
            unlike = list(differences(pixels, model.appearance, list(model.prepare.size))) if model.appearance else []
            unlike += ["it shows noise and no structure"] * featureless + ["it is an angiogram"] * is_angiogram(header)
            instance.notes += [f"Warning: {text}." for text in unlike]
        return instance
