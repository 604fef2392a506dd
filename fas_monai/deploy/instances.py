"""Each file of an input folder, as an image for the network or a reason why not."""

import io
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
import torch
from PIL import Image

from fas_monai.core.errors import InputError
from fas_monai.core.eye_words import NO_EYE
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.origin import Origin, retinal_field, text_of
from fas_monai.deploy.schema import LONGEST_UID, VolumeResult
from fas_monai.deploy.volumes import BScanCollector, volume_cells
from fas_monai.images.admission import Verdict
from fas_monai.images.dicom import is_dicom, read_frames, read_header
from fas_monai.images.discovery import group_volumes, walk
from fas_monai.images.headers import modality_of, read_eye
from fas_monai.images.series import natural_order
from fas_monai.images.stack_discovery import group_b_scans
from fas_monai.runs.decisions.stacks import decided
from fas_monai.runs.predictor import Reading, Result
from fas_monai.runs.stacks import Stack
from fas_monai.stats.drift import sketch

BATCH_SIZES = {2: 8, 3: 2}
_THUMBNAIL_SIDE = 256
_UIDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error or its cause is a lack of memory. On a CPU, PyTorch raises a plain RuntimeError for that."""
    if error is None:
        return False
    is_torchs = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_torchs or isinstance(error, (MemoryError, torch.OutOfMemoryError)) or is_out_of_memory(error.__cause__)


@dataclass
class Instance:
    """One image on its way through the operators. With a `refusal`, or if it is `ungradable`, it has no `probability`.

    A model of classes or findings gives no `probability` either, but only its calibrated `logits`.

    Attributes:
        identity: its patient, UIDs, eye and checksum as one string. It is empty unless it was judged by its pixels.
        variant: marks an ungradable or reframed image, whose report then gets another UID.
        others: the header of each further file of a volume, by the file's name.
        is_of_visit: whether it was taken for this screening, so that its visit needs an answer even if it is refused.
        checksum: the CRC-32 of all its pixels. `checksums` has that of each SOP instance, by UID.
        ledger_note: the ledger's remark on a new or corrected image, which may be empty. It is None for a repeat.
        content: a longer digest of the pixels.
        thumbnail: a small JPEG for its visit's PDF.
        group: the one whose thresholds it gets, for a model of `--threshold_by`.
        stack: the B-scans of a volume that is scored by its highest. `volume` then names the one that decided.
    """

    file: str
    header: pydicom.Dataset | None = None
    sop_instance_uid: str = ""
    eye: str = "unknown"
    identity: str = ""
    variant: str = ""
    image: torch.Tensor | None = None
    probability: float | None = None
    refusal: str = ""
    ungradable: str = ""
    others: dict[str, pydicom.Dataset] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)
    is_of_visit: bool = False
    logits: np.ndarray | None = None
    features: bytes | None = None
    checksum: int | None = None
    checksums: dict[str, int] = field(default_factory=dict)
    ledger_note: str | None = None
    decision: int | None = None
    retinal_field: str = ""
    content: str = ""
    thumbnail: bytes | None = None
    stack: Stack | None = None
    b_scans: BScanCollector | None = None
    volume: VolumeResult | None = None
    group: str = ""

    @property
    def headers(self) -> list[pydicom.Dataset]:
        """One header for each distinct SOP instance. Copies of a file count once."""
        assert self.header
        headers = (*self.others.values(), self.header)
        return list({text_of(header, "SOPInstanceUID"): header for header in headers}.values())

    @property
    def has_result(self) -> bool:
        return not self.refusal and (self.probability is not None or self.logits is not None or bool(self.ungradable))

    @property
    def verdict(self) -> Verdict:
        if self.refusal:
            return Verdict("refused", self.refusal)
        return Verdict("ungradable", self.ungradable) if self.ungradable else Verdict()

    @property
    def volume_cells(self) -> dict[str, Any]:
        return volume_cells(Result(self.verdict, self.logits, stack=self.stack), self.volume)

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        self.image = self.probability = self.decision = self.logits = self.features = self.volume = None

    def withhold(self, reason: str) -> None:
        """Refuse the image for a reason other than its pixels. An earlier result for the same pixels stays valid."""
        self.refuse(reason)
        self.identity = ""

    @contextmanager
    def refusing(self, step: str) -> Iterator[None]:
        """Whatever is wrong with this file becomes its refusal, so that the others go on."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # pydicom would print the values that break the standard.
                yield
        except Exception as error:  # A damaged header raises one of many types, and only when a value is used.
            if is_out_of_memory(error):
                raise
            reason = " ".join(str(error).split())[:200]
            self.refuse(str(error) if isinstance(error, InputError) else f"{step} ({type(error).__name__}: {reason})")


def list_files(root: Path) -> list[Path]:
    """Every file, and every folder that cannot be opened."""
    found = [file for _, files in walk(root, hidden=True) for file in files]
    if not found:
        raise InputError(f"There are no files under {root}.")
    return sorted(found, key=natural_order)


def _header(path: Path) -> pydicom.Dataset:
    if not path.is_file():
        raise InputError("it cannot be opened as a file")
    if not is_dicom(path):
        raise InputError("it is not a DICOM file")
    return read_header(path)


def _checksum(pixels: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(pixels).data)


def _thumbnail(pixels: np.ndarray, side: int = _THUMBNAIL_SIDE) -> bytes:
    """Of a photograph, or of a volume's middle B-scan."""
    picture = pixels if pixels.ndim == 3 else pixels[:, pixels.shape[1] // 2]
    step = max(picture.shape) // (3 * side) + 1
    picture = np.moveaxis(picture[:, ::step, ::step], 0, -1).clip(0)
    # Grey images seldom fill their 16 bits, and would look black.
    small = Image.fromarray(
        (255 * picture[..., 0] / (picture.max() or 1) if picture.shape[-1] == 1 else 255 * picture).astype(np.uint8)
    )
    small.thumbnail((side, side))
    small.save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()


def identity_of(who: list[str], eye: str, checksum: int | None) -> str:
    """`who` has the patient's id and the UIDs of the study and the instance."""
    return ascii((who, eye, checksum))


def _identity(header: pydicom.Dataset, checksum: int) -> str:
    who = [str(header.get(keyword)) for keyword in ("PatientID", "StudyInstanceUID", "SOPInstanceUID")]
    return identity_of(who, read_eye(header), checksum)


class Reader:
    """Reads DICOM files as instances. `images` lists the files of each image, which are several only for a volume."""

    def __init__(self, paths: Sequence[Path], name: Callable[[Path], str], model: ExportedModel) -> None:
        self.paths, self._name, self.model = paths, name, model
        volumes = (
            group_volumes(self.paths, model.kind, model.admission.b_scans) if model.kind.spatial_dims == 3 else None
        )
        volumes = group_b_scans(self.paths, model.kind) if model.scores_stacks else volumes
        self.images = sorted(volumes or zip(self.paths), key=lambda paths: natural_order(paths[0]))
        holders: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            with Instance("").refusing(""):
                holders[str(_header(path).SOPInstanceUID)].append(path)
        self._clashes, self._last_copy = set[str](), dict[Path, Path]()
        for uid, files in holders.items():
            if len(files) > 1:
                self._compare(uid, files)

    @classmethod
    def of_folder(cls, root: Path, model: ExportedModel) -> "Reader":
        def name(path: Path) -> str:
            return path.relative_to(root).as_posix().encode(errors="backslashreplace").decode()

        return cls(list_files(root), name, model)

    def _compare(self, uid: str, paths: list[Path]) -> None:
        """Sort files that share a UID into clashes and copies.

        Copies all take the last one's header. Otherwise each would be entered as a correction of the others.
        """
        identities = {}
        for path in paths:
            with Instance("").refusing(""):
                header = _header(path)
                identities[path] = _identity(header, _checksum(read_frames(path))), Origin.of(header).known_by
        if len(set(identities.values())) > 1:
            self._clashes.add(uid)
        elif identities:
            self._last_copy |= dict.fromkeys(identities, list(identities)[-1])

    def identify(self, paths: Sequence[Path]) -> Instance:
        """All that the headers say. No pixel is decoded."""
        instance = Instance(self._name(paths[0]), others={self._name(path): pydicom.Dataset() for path in paths[1:]})
        with instance.refusing("it cannot be read"):
            instance.header = header = _header(self._last_copy.get(paths[0], paths[0]))
            instance.origin, instance.retinal_field = Origin.of(header), retinal_field(header)
            instance.sop_instance_uid = text_of(header, "SOPInstanceUID")
            instance.eye = read_eye(header) if self.model.kind.has_eyes else NO_EYE
            instance.others = {self._name(path): _header(self._last_copy.get(path, path)) for path in paths[1:]}
            headers = header, *instance.others.values()
            missing = [keyword for part in headers for keyword in _UIDS if not part.get(keyword)]
            # Where the retina cannot be seen, a photographer takes the front of the eye.
            has_study = bool(instance.origin.study)
            instance.is_of_visit = has_study and header.get("Modality") in self.model.kind.modalities[:1]
            for part in headers:
                self.model.kind.check_header(part)
                if reason := self.model.admission.other_modality(modality_of(part)):
                    raise InputError(reason)
            instance.is_of_visit = has_study
            if missing:
                raise InputError(f"it has no {missing[0]}, so no report could refer to it")
            if any(len(text_of(part, "SOPInstanceUID")) > LONGEST_UID for part in headers):
                raise InputError(f"its SOP Instance UID has over {LONGEST_UID} characters, which no archive takes")
        instance.group = self.model.group_of(instance.header)
        return instance

    def _checksums(self, header: pydicom.Dataset, paths: Sequence[Path], whole: int) -> dict[str, int]:
        if self.model.kind.spatial_dims == 2:
            return {text_of(header, "SOPInstanceUID"): whole}
        # Each file has a checksum, so that it is recognised if it comes again with another subset of the volume.
        return {text_of(_header(path), "SOPInstanceUID"): _checksum(read_frames(path)) for path in paths}

    def read(self, paths: Sequence[Path]) -> Instance:
        if (instance := self.identify(paths)).refusal:
            return instance
        assert instance.header
        with instance.refusing("it cannot be read"):
            read: Any = self.model.predictor.read
            b_scans = BScanCollector(self._name, partial(_thumbnail, side=2 * _THUMBNAIL_SIDE))
            reading = (replace(read, on_b_scan=b_scans.add) if self.model.scores_stacks else read)(paths)
            assert reading.examination
            verdict, (measurements, pixels, _) = reading.verdict, reading.examination
            if reading.stack:
                instance.stack, instance.b_scans = reading.stack, b_scans
                instance.checksum, instance.checksums = b_scans.checksum, b_scans.checksums
                instance.content, instance.thumbnail = measurements.content, b_scans.middle_thumbnail
            elif pixels is not None:
                instance.checksum = whole = _checksum(pixels)
                instance.checksums = self._checksums(instance.header, paths, whole)
                instance.content, instance.thumbnail = measurements.content, _thumbnail(pixels)
            if any(part.SOPInstanceUID in self._clashes for part in instance.headers):
                raise InputError("another image has the same SOP Instance UID, so a report could be taken for either")
            instance.identity = "" if instance.checksum is None else _identity(instance.header, instance.checksum)
            if verdict.status == "refused" or instance.checksum is None:
                raise InputError(verdict.reason)
            instance.ungradable = verdict.reason
            instance.variant = " ungradable" if verdict.reason else " reframed" * measurements.reframed
            instance.image = reading.image
        return instance


def score(instances: Sequence[Instance], model: ExportedModel) -> None:
    """Give each instance that has an image its probability, and let go of the image."""
    ready = [instance for instance in instances if instance.image is not None]
    readings = [Reading(instance.verdict, instance.image, stack=instance.stack) for instance in ready]
    results = model.predictor.score(readings, features=True)
    for instance, result in zip(ready, results, strict=True):
        result = decided(result, rule := model.rule.of_group(instance.group))
        instance.image, instance.logits, instance.stack = None, result.logits, result.stack
        if result.verdict.status == "ungradable":
            instance.ungradable, instance.variant = result.verdict.reason, " ungradable"
        if instance.b_scans and (volume := instance.b_scans.result(result, rule)):
            instance.volume, instance.thumbnail = volume, instance.b_scans.thumbnails[volume.number]
            instance.notes += filter(None, [volume.sentence, volume.caution])
        if result.verdict.status == "refused":
            instance.refuse(result.verdict.reason)
        if result.logits is not None and model.rule.has_referral:
            instance.probability = model.probability(result.logits)
            instance.decision = int(rule.refers(result.logits[None])[0])
        if result.features is not None:
            instance.features = sketch(result.features).tobytes()
