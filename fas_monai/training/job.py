"""A training run from its checks to its last epoch. The training itself is the config's `SupervisedTrainer`."""

import json
import logging
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.engines import SupervisedTrainer

from fas_monai import __version__
from fas_monai.core import processes
from fas_monai.core.backends import for_training
from fas_monai.core.components import describe
from fas_monai.core.errors import InputError, listing
from fas_monai.core.files import sha256
from fas_monai.core.tensors import load_tensors, padded, save_tensors
from fas_monai.images.admission.appearance import has_scene_tests
from fas_monai.images.phantoms import write_phantoms
from fas_monai.images.transforms import Preparation
from fas_monai.methods import GroupLoss, Samples
from fas_monai.methods.base import GroupHandOver
from fas_monai.networks import Calibrated, Classifier
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.migrations.orientation import stored_orientation
from fas_monai.runs.migrations.unfinished import UnfinishedFormat3
from fas_monai.runs.outcome import label_of
from fas_monai.runs.record import RunRecord
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.pigment import add_pigment
from fas_monai.tables.status import marked_synthetic
from fas_monai.tables.writing import write_csv
from fas_monai.training.datasets.cache import PreparedImages
from fas_monai.training.datasets.cohort import Cohort, Selection
from fas_monai.training.datasets.features import FrozenFeatures
from fas_monai.training.epochs import EpochKeeper
from fas_monai.training.finishing import Finishing, TrainedNetwork, chooser_of, group_chooser_of
from fas_monai.training.forward import batch_preparation
from fas_monai.training.inspection import check_leakage, show_data
from fas_monai.training.manifest_kind import check_bundle, check_not_mixed
from fas_monai.training.own_parts import as_module, own_network, rehearse, sample_loss, set_views
from fas_monai.training.resuming import check_same_data, run_to_continue
from fas_monai.training.settings import TrainSettings

logger = logging.getLogger(__name__)

_PACKAGES = ("monai", "torch", "pytorch-ignite", "timm", "numpy", "pillow", "pydicom")


def first_record(settings: TrainSettings, config: dict[str, Any]) -> RunRecord:
    versions = {"fas_monai": __version__, "python": platform.python_version()}
    return RunRecord(
        finished=False,
        synthetic=settings.manifest is None,
        settings=settings.model_dump(mode="json"),
        versions=versions | {package: version(package) for package in _PACKAGES},
        plugins=list(map(sha256, settings.plugin)),
        config=json.loads(json.dumps({key: config[key] for key in config if key != "_meta_"}, default=str)),
    )


class Training:
    """Checks the folder and the manifest when it is made. Nothing of an earlier run is removed until all checks pass.

    Attributes:
        images: gives an item of the cohort its input: the prepared image, or a frozen backbone's features.
        design: for the config's `Classifier`, as is `feature_width`.
        workers: for the loaders. Features are in memory, and need none.
    """

    def __init__(self, settings: TrainSettings, config: ConfigParser, device: torch.device | str) -> None:
        self.settings, self.config, self.device = settings, config, device
        self.folder, self.method = RunFolder(settings.output_dir), settings.training_method
        self.prepare_batch = batch_preparation(self.method.needs_group_in_use)
        self.record = first_record(settings, config.get())
        preprocessing = describe(config, "preprocessing")
        self.record.update(preprocessing=preprocessing, balances_classes=self.method.balances_classes)
        with self.folder.locked():
            inputs = settings.manifest, settings.weights
            self.folder.check_free(*inputs, phantoms=settings.manifest is None, members=settings.members)
            self.earlier = None if settings.overwrite else run_to_continue(self.folder, self.record)
            self.manifest = self._read_manifest()
        # A run that an earlier release began goes on with the images that it had, read as they were.
        self._has_scene_tests = bool(self.earlier and has_scene_tests(self.earlier.appearance))
        preparation = self._preparation = Preparation(preprocessing, not self._has_scene_tests)
        self.task = self.manifest.task
        self.record.settings["levels"] = list(self.task.levels)
        self.design = replace(settings.design(), outputs=self.task.outputs, ordered=self.task.is_ordered)
        if self.task.is_ordered:
            self.design = replace(self.design, findings=len(self.task.refer))
        self.feature_width, self.workers = None, settings.num_workers
        cache = None if settings.frozen else settings.image_cache(self.folder.cache)
        self.images: PreparedImages | FrozenFeatures = PreparedImages(preparation, settings.kind, cache)
        if settings.frozen:
            source = settings.backbone, bool(settings.pretrained), settings.weights, self.design
            self.images = FrozenFeatures(self.images, *source, settings.cache_dir or self.folder.cache.parent, device)
            self.design, self.feature_width, self.workers = self.images.design, self.images.width, 0

    @cached_property
    def _format_3_run(self) -> UnfinishedFormat3 | None:
        if not self.earlier or self.earlier.states_orientation:
            return None
        rows = load_tensors(self.folder.rows) if self.folder.rows.exists() else {}
        return UnfinishedFormat3(rows, self.earlier.groups)

    def _read_manifest(self) -> Manifest:
        settings, phantoms = self.settings, self.folder.phantoms
        if not settings.manifest:
            logger.warning("No --manifest: training on SYNTHETIC phantoms. The results say nothing about patients.")
            if processes.leads():
                with self.folder.writing_phantoms():
                    write_phantoms(phantoms, settings.kind)
            idist.barrier()
        path, layout = settings.manifest or phantoms / "manifest.csv", settings.layout()
        table = layout.read(path, settings.encoding if settings.manifest else None)
        if not settings.attribute and (self.method.uses_groups or settings.select_by != "auc"):
            columns = listing(table.header, most=60)
            raise InputError(f"Name the column of the groups with --attribute. The manifest's columns are {columns}.")
        if self.earlier or self._continues_folds():  # The data's fingerprint holds it to the split that it began with.
            layout = layout.as_released(table)
        return Manifest(
            table, layout, settings.dataset_dir or path.parent, stored=bool(self._format_3_run), trains=True
        )

    def _continues_folds(self) -> bool:
        if not self.settings.fold or self.settings.overwrite:
            return False
        return RunFolder(self.folder.path.parent.parent).has_folds

    @cached_property
    def cohort(self) -> Cohort:
        """Raises one error with every problem of the manifest and its images."""
        settings, manifest = self.settings, self.manifest
        selection = Selection(*(getattr(settings, field.name) for field in fields(Selection)))
        as_stored = stored_orientation(self.earlier, lambda: manifest.paths) if self.earlier else None
        if settings.manifest and self._preparation.standard_step and not self.earlier:
            check_bundle(manifest.paths, settings.image_kind)
        # Its loaders draw random numbers, and how many depends on what is cached.
        with self.folder.locked(), torch.random.fork_rng(devices=[]):
            earlier = as_stored, self._format_3_run, self._has_scene_tests
            cohort = Cohort(manifest, self.images, settings.image_size, selection, settings.num_workers, *earlier)
        unreadable = [row for row, measurements in enumerate(cohort.measurements) if measurements.unreadable]
        if not self.earlier:
            check_not_mixed(manifest, settings.image_kind, unreadable)
        if not (manifest.problems.found and unreadable):
            self._check_groups(cohort)  # Until the images can be read, the groups' counts say nothing.
        manifest.problems.raise_any()
        group_chooser_of(cohort, settings)  # It refuses a bad --threshold_by, which must be a column of the user's.
        add_pigment(manifest, list(map(settings.kind.pigment, cohort.measurements)))
        chooser, rows = chooser_of(cohort, settings)
        chooser.check(np.isin(rows, cohort.admitted_rows("val")))
        if self.earlier:
            check_same_data(self.folder, self.earlier, cohort)
        return cohort

    def _check_groups(self, cohort: Cohort) -> None:
        codes, problems, val = self.manifest.groups.codes, self.manifest.problems, cohort.admitted_rows("val")
        if self.method.uses_groups and len(set(codes[cohort.admitted_rows("train")]) - {-1}) < 2:
            problems.add(-1, f"--method {self.method.name} needs two known groups or more in the train split")
        targets = self.manifest.targets[val][:, self.task.selecting]
        with_classes = [code for code in set(codes[val]) - {-1} if _has_both_classes(targets[codes[val] == code])]
        if (select_by := self.settings.select_by) != "auc" and len(with_classes) < 2:
            problems.add(-1, f"--select_by {select_by} needs two groups with both classes in the val split")

    @cached_property
    def samples(self) -> Samples:
        rows, manifest, settings = self.cohort.admitted_rows("train"), self.manifest, self.settings
        groups = manifest.groups
        return Samples(groups.codes[rows], groups.names, manifest.targets[rows], settings.seed, settings.epochs)

    def network(self, network_def: Any) -> Calibrated:
        """The config's network, fitted to the cohort and wrapped by the method, on the device."""
        items, network, description = self.cohort.items("train"), network_def, None
        if type(network) is not Classifier:
            if self.settings.weights:
                raise InputError("--weights is for a --backbone. Load your own network's weights in its 'network_def'.")
            images = torch.stack(padded([self.images(item)["image"] for item in items[:2]]))
            network, description = own_network(network, describe(self.config, "network_def"), self.design, images)
        elif (network.name, network.design.outputs) != (self.settings.backbone, self.task.outputs):
            raise InputError("Choose a Classifier's network with --backbone, and leave its 'network_def' as it is.")
        elif self.settings.frozen:
            network.standardise.fit(torch.stack([self.images(item)["image"] for item in items]))  # type: ignore[operator]
        elif self._preparation.standard_step:
            network.take_as_white(self.settings.kind.white_level(self.cohort.appearance))
        wrapped = self.method.wrap(network, len(self.samples.names))
        set_views(wrapped, False)
        self.record.update(network=description, design=asdict(network.design))
        if not isinstance(wrapped, Calibrated):
            raise InputError("A method must wrap the network in a subclass of fas_monai.networks.Calibrated.")
        self.record.wraps_network = wrapped is not network
        if self.method.needs_group_in_use:
            logger.warning("This model needs each image's group when it is used, and cannot be exported.")
        return wrapped.to(self.device)

    def loss_function(self, loss: Any, network: Calibrated) -> torch.nn.Module:
        """The config's loss as the method weights it, on the device."""
        torch.manual_seed(self.settings.seed)  # A loss may have layers of its own.
        loss = self.method.loss(sample_loss(loss, self.samples.targets), network, self.samples)
        return as_module(loss).to(self.device)

    def method_handlers(self, loss: Any, network: Calibrated) -> list[Any]:
        hand_over = [GroupHandOver(loss)] if isinstance(loss, GroupLoss) else []
        return [*hand_over, *self.method.handlers(loss, network, self.samples)]

    def selecting(self, output: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The validator's logits and targets, of the outputs that pick the epoch."""
        logits, targets = (output[key].detach().cpu()[:, self.task.selecting] for key in ("pred", "label"))
        return logits, targets

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.folder.locked(), for_training(self.settings.repeatable), warnings.catch_warnings():
            # The report says which groups have no AUC, by name. Here they are codes.
            warnings.filterwarnings("ignore", "ES-AUC is undefined|These groups lack a class")
            # The schedule counts batches, also those of which only the gradients are kept.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            yield

    def run(self, trainer: SupervisedTrainer, keeper: EpochKeeper) -> None:
        with self.running():
            self.finish(self.train(trainer, keeper))

    def train(self, trainer: SupervisedTrainer, keeper: EpochKeeper) -> TrainedNetwork:
        """Take the epochs that are still to do."""
        network: Any = trainer.network
        trainer.state.max_epochs = self.settings.epochs  # A run that continues has its own.
        if type(network) is not Classifier or not self._preparation.standard_step:
            rehearse(trainer, keeper.validator)
        if self.earlier and self.folder.checkpoint.exists():  # A later member of an ensemble may have none yet.
            keeper.restore(trainer)
        if processes.leads():
            self.begin()
        if trainer.state.epoch < self.settings.epochs:
            with keeper.while_training:
                trainer.run()
        network.load_state_dict(keeper.best_weights)
        notes, cautions = self.method.remarks(keeper.history[-1], self.samples)
        if keeper.best_epoch < (first := keeper.first_kept_epoch):
            cautions = [*cautions, f"Training stopped before epoch {first}, where the method's last stage begins."]
        return TrainedNetwork(network, keeper.best_epoch, keeper.seconds, notes, cautions)

    def finish(self, trained: TrainedNetwork) -> None:
        Finishing(self.settings, self.folder, self.record, self.cohort, self.images, self.device).run(trained)

    @property
    def inputs(self) -> list[Path]:
        return [*filter(None, [self.settings.manifest]), *self.manifest.paths]

    def begin(self) -> None:
        folder, cohort, manifest, record = self.folder, self.cohort, self.manifest, self.record
        if not self.earlier:
            folder.clear(self.inputs)
        record.update(
            device=str(self.device),
            processes=idist.get_world_size(),
            input_shape=cohort.shape,
            groups=self.samples.names,
            data_fingerprint=cohort.fingerprint,
            train_images={"all": len(self.samples.groups), "groups": self.samples.counts},
            appearance=cohort.appearance,
            statuses=cohort.statuses(),
            label=label_of(manifest),
        )
        if not cohort.format_3_run:
            record.orientation = cohort.as_stored
        if self.settings.report or not self.settings.fold:  # A cross-validation looks once, for all its folds.
            record.leakage = check_leakage(cohort, folder, self.settings.report)
        folder.begin(record)
        save_tensors(cohort.content, folder.rows)
        rows = manifest.table.frame
        rows = rows if manifest.split is not None else rows.assign(split=cohort.split)
        write_csv(marked_synthetic(rows) if record.synthetic else rows, folder.split)
        sizes = ", ".join(f"{len(cohort.admitted_rows(name)):,} {name}" for name in ("train", "val", "test"))
        where = f"{record.processes} processes" if record.processes > 1 else self.device
        logger.info("Training on %s with --method %s: %s images.", where, self.method.name, sizes)
        for sentence in cohort.notes():
            logger.warning(sentence)
        show_data(cohort, folder, record)


def _has_both_classes(targets: np.ndarray) -> bool:
    return bool(((targets == 0).any(axis=0) & (targets == 1).any(axis=0)).all())
