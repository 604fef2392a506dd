"""A finished run or an export, read and never changed."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fas_monai.core.components import Description, build
from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.tensors import load_tensors
from fas_monai.images.admission import Admission, ImageMeasurements, describe, examine
from fas_monai.images.decode import AsStored
from fas_monai.images.kinds import kind_of
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.transforms import Preparation
from fas_monai.methods import METHODS, Method
from fas_monai.networks import Calibrated, Classifier, Design, OwnClassifier
from fas_monai.networks.ensemble import ensemble_of
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.leakage import Leakage
from fas_monai.runs.migrations.orientation import stored_orientation
from fas_monai.runs.migrations.weights import migrate_network
from fas_monai.runs.outcome import Outcome
from fas_monai.runs.predictor import ImageFiles, ImageReader, Predictor, Result
from fas_monai.runs.record import RunRecord
from fas_monai.runs.seen import SeenImages
from fas_monai.stats.groups import UNKNOWN
from fas_monai.tables.attributes import CROSS, group_key, read_crossed
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.reading import Table
from fas_monai.tables.tasks import Task

logger = logging.getLogger(__name__)

_SAMPLE = 200


def has_standard_preprocessing(record: RunRecord) -> bool:
    """Whether it is what `--image_size` and `--preprocess` say."""
    flags = record.settings["image_size"], record.design.get("preprocess", "contrast"), record.settings["image_kind"]
    step = None if record.preprocessing is None else Preparation(record.preprocessing).standard_step
    return step is not None and (list(step.size), step.preprocess, step.kind.name) == flags


class TrainedModel:
    """The run in `output_dir`. It may be absent until it is used, since MONAI's checks build every component.

    The model of a cross-validation is that of its first fold, which is fixed in advance and not picked by a result.
    """

    def __init__(self, output_dir: Any, spatial_dims: int | None = None, image_kind: str | None = None) -> None:
        self._named = self.folder = RunFolder(Path(str(output_dir)).expanduser().resolve())
        if (record := self.folder.read_record()) and record.has_folds and record.finished:
            self.folder = self.folder.fold(1)
            record = self.folder.read_record()
        self.exists, self.record = record is not None, record or RunRecord(settings={})
        self.settings, self.finished = self.record.settings, self.record.finished
        self.design, self.preprocessing = Design(**self.record.design), self.record.preprocessing
        self.spatial_dims: int = self.settings.get("spatial_dims", spatial_dims or 0)
        self._image_kind = self.settings.get("image_kind", image_kind)
        is_of_oct_bundle = (image_kind, self._image_kind) == ("oct_volume", "bscan")
        is_other = spatial_dims not in (None, self.spatial_dims) or image_kind not in (None, self._image_kind)
        if is_other and not is_of_oct_bundle:
            raise InputError(f"{self.folder.path} holds a model of {self.settings['bundle']}: use that bundle.")

    def require_finished(self) -> None:
        if not self.exists:
            raise InputError(f"There is no trained model in {self.folder.path}: pass the run's --output_dir.")
        if not self.finished:
            raise InputError(f"The run in {self.folder.path} has not finished: repeat its command to continue it.")

    @property
    def kind(self) -> ImageKind:
        return kind_of(self._image_kind, self.spatial_dims)

    @property
    def scores_stacks(self) -> bool:
        """Whether it was trained on single B-scans, and scores a volume by its highest."""
        return self.record.threshold_basis is not None

    @property
    def task(self) -> Task:
        return self.record.task

    @property
    def leakage(self) -> Leakage | None:
        """What predicted the label without the image. A cross-validation checks that once, for all its folds."""
        return record.leakage if (record := self._named.read_record()) else None

    @property
    def outcome(self) -> Outcome:
        return Outcome.of(self.record)

    @property
    def wrapper(self) -> Method | None:
        """The method, if it has wrapped the network. A model of any other needs nothing of its method's."""
        if not self.record.wraps_network:
            return None
        if (method := METHODS.get(self.settings["method"])) is None:
            raise InputError(f"This model needs its method, {self.settings['method']}: pass --plugin with its file.")
        return method(**{flag: self.settings[flag] for flag in method.model_fields if flag in self.settings})

    def rule(self, threshold: float | None = None, fields: int | None = None) -> DecisionRule:
        """The stored rule, with the main finding's `threshold` and the number of `fields` if they are given."""
        rule = DecisionRule.of(self.record).with_threshold(threshold)
        if (by := self.record.group_thresholds) and not rule.by:
            logger.warning("--threshold holds for everyone, in place of the thresholds by %s.", by.grouping.title)
        return replace(rule, fields=fields or rule.fields)

    @cached_property
    def admission(self) -> Admission:
        as_stored = stored_orientation(self.record, lambda: self.manifest().paths)
        appearance = self.record.appearance
        if not appearance and not self.record.export:  # Format 1 did not record it.
            with suppress(InputError):
                sample = np.random.default_rng(0).permutation(np.array(self._paths_of("train"), object))[:_SAMPLE]
                appearance = describe(self._examine(sample, as_stored))
        return Admission(self.settings["image_size"], appearance, as_stored, self.kind.name)

    def reader(self, preprocessing: Description | list[Description] | None) -> ImageReader | None:
        if not self.finished:
            return None
        if preprocessing is None:
            raise InputError(
                "This run had a 'prepare' of its own, which its release did not store. Give evaluate.json or "
                "inference.json the same transforms as 'preprocessing', or train it again."
            )
        return ImageReader(self.admission, Preparation(preprocessing), self.record.input_shape, self.scores_stacks)

    def network_def(self, untrained_backbone: str = "") -> Calibrated:
        """The network without its weights, which takes `models/model.pt` as it is stored."""
        members = [self._member(untrained_backbone)]
        while len(members) < len(self.record.members):
            # A frozen backbone is held once, by the first member.
            members.append(self._member(untrained_backbone, members[0].width if self.design.frozen else None))
        return ensemble_of(members)

    def _member(self, untrained_backbone: str, width: Any = None) -> Calibrated:
        if self.record.network:
            return OwnClassifier(build(self.record.network), self.design)
        network = Classifier(
            self.settings.get("backbone", untrained_backbone), self.spatial_dims, design=self.design, width=width
        )
        encoder = cache(lambda: load_tensors(self.folder.backbone))
        lacks_encoder = self.design.frozen and not self.record.export and not width

        def complete(module: Any, weights: dict[str, Any], prefix: str, *_: Any) -> None:
            if lacks_encoder:
                weights.update({prefix + name: tensor for name, tensor in encoder().items()})
            if not prefix:
                migrate_network(weights)
                # The weights do not hold the design, such as the number of views, so they would make another model.
                calibration = weights.get("calibration", module.calibration)
                if not self.exists and calibration.tolist() != module.calibration.tolist():
                    raise InputError(f"These weights are a run's, and {self.folder.path} is no run: pass --output_dir.")

        network.register_load_state_dict_pre_hook(complete)
        return network

    def load(self, network_def: torch.nn.Module) -> Calibrated:
        """That network as the method had it, with the weights if the run has finished."""
        network = network_def
        if not isinstance(network, Calibrated):
            copies = [network, *(deepcopy(network) for _ in self.record.members[1:])]
            network = ensemble_of([OwnClassifier(member, self.design) for member in copies])
        if self.finished:
            network = self.wrapper.wrap(network, len(self.record.groups)) if self.wrapper else network
            try:
                network.load_state_dict(load_tensors(self.folder.model))
            except RuntimeError as error:
                raise InputError(f"{self.folder.model} does not fit the run's {self.record.network_name}.") from error
            if self.record.synthetic:
                logger.warning("This model was trained on SYNTHETIC phantoms. Its scores say nothing about patients.")
        return network.eval()

    def predictor(self, device: torch.device | str = "cpu", **options: Any) -> Predictor:
        """`options` are those of `Predictor`."""
        self.require_finished()
        reader: Any = self.reader(self.preprocessing)
        return Predictor(self.load(self.network_def()).to(device), reader, device, **options)

    def predict(self, images: Sequence[ImageFiles | Path], device: torch.device | str = "cpu") -> list[Result]:
        return self.predictor(device).predict(images)

    def images(self, files: Sequence[Sequence[Path]], table: Table | None) -> list[ImageFiles]:
        """Each with its group, from its row of the table, if the network needs that."""
        if self.wrapper and self.wrapper.needs_group_in_use:
            return list(map(ImageFiles, files, self._groups(table)))
        return list(map(ImageFiles, files))

    def _groups(self, table: Table | None) -> list[int]:
        specs, method = self.settings["attribute"], self.settings["method"]
        needs = f"This {method} model needs each image's group: pass a --manifest with {listing(specs)}."
        if table is None:
            raise InputError(needs)
        problems = Problems(table.source)
        kept = [*self.settings["known"], *(part for name in self.record.groups for part in name.split(CROSS))]
        try:
            groups = read_crossed(table, specs, self.settings["unknown"], problems, kept)
        except InputError as error:
            raise InputError(f"{needs} {error}") from error
        problems.raise_any()
        known = {group_key(name): code for code, name in enumerate(self.record.groups)}
        codes = np.array([*(known.get(group_key(name), UNKNOWN) for name in groups.names), UNKNOWN])[groups.codes]
        if count := np.count_nonzero(codes == UNKNOWN):
            logger.warning("%d rows are in none of the groups (%s) and get the global model.", count, listing(known))
        return codes.tolist()

    def manifest(self, attribute: Sequence[str] = ()) -> Manifest:
        """The run's own table, with each row's split."""
        return self._read_manifest(attribute) if attribute else self._own_manifest

    @cached_property
    def _own_manifest(self) -> Manifest:
        return self._read_manifest(self.settings["attribute"])

    def _read_manifest(self, attribute: Sequence[str]) -> Manifest:
        root, layout = self.image_root(), replace(self.record.layout, attribute=attribute)
        return Manifest(layout.read(self.folder.split), layout, root, stored=True)

    def _paths_of(self, *splits: str) -> list[Path]:
        manifest = self.manifest()
        return [manifest.paths[row] for row in np.flatnonzero(np.isin(manifest.split, splits))]  # type: ignore[arg-type]

    def _examine(self, paths: Iterable[Path], as_stored: AsStored | None) -> list[ImageMeasurements]:
        return [examine([path], self.kind, as_stored).measurements for path in paths]

    @cached_property
    def seen_contents(self) -> tuple[SeenImages, str]:
        """The images that the model was trained or tuned on, and a caution if some are not known."""
        unchecked = "so it could not be checked whether the model was trained on any of these images or patients."
        if self.folder.seen.exists():
            origins = self.record.adaptation, self.record.export
            is_partial = any(origin and origin.history_unknown for origin in origins)
            caution = f"The model comes from one whose training images are not all known, {unchecked}" * is_partial
            return SeenImages.read(self.folder.seen, self.record.seen_salt), caution
        if self.record.export:
            return SeenImages(), f"This export holds no digests of its training images, {unchecked}"
        try:
            measurements = self._examine(self._paths_of("train", "val"), self.admission.as_stored)
        except InputError:
            return SeenImages(), f"The run lacks its table of training images, {unchecked}"
        caution = f"The run's images have moved, {unchecked}" * any(image.unreadable for image in measurements)
        return SeenImages().including(image.content for image in measurements), caution

    def beside(self, suffix: str) -> Path:
        return self._named.path.with_name(self._named.path.name + suffix)

    def image_root(self) -> Path:
        """Where the paths of the run's own tables start."""
        if self.record.export:
            raise InputError("An exported bundle holds no images: name yours with --manifest.")
        if not self.settings["manifest"]:
            return self.folder.phantoms
        return Path(self.settings["dataset_dir"] or Path(self.settings["manifest"]).parent)

    def check_free(self, path: Path, flag: str, *inputs: Path | None) -> None:
        """Refuse to write over an input, or over a file of this run or another."""
        taken = {*self.folder.outputs(), self.folder.phantoms / "manifest.csv", *inputs}
        neighbour = RunFolder(path.parent)
        if path in taken or (neighbour.record.exists() and path in neighbour.outputs()):
            raise InputError(f"Writing {path} would replace an input or a file of a training run: change --{flag}.")
