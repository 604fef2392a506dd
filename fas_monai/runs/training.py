"""A training run from its checks to its report. The training itself is the config's `SupervisedTrainer`."""

import logging
import math
import platform
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from scipy.special import expit

from fas_monai import __version__
from fas_monai.files import replacing
from fas_monai.networks import Classifier, GroupClassifier
from fas_monai.runs import processes
from fas_monai.runs.calibration import choose_threshold, fit_platt
from fas_monai.runs.cohort import Cohort, appearance
from fas_monai.runs.costs import Probe, count_parameters
from fas_monai.runs.epochs import EpochKeeper
from fas_monai.runs.features import FrozenFeatures
from fas_monai.runs.folder import RunFolder, save_tensors
from fas_monai.runs.forward import keep_freed_memory
from fas_monai.runs.resuming import check_same_data, fit_trainer, run_to_continue
from fas_monai.runs.scoring import report, score_rows, write_predictions
from fas_monai.runs.settings import TrainSettings
from fas_monai.runs.weighting import weighting_of
from fas_monai.tables.writing import write_csv

logger = logging.getLogger(__name__)

_PACKAGES = ("monai", "torch", "pytorch-ignite", "timm", "numpy", "pillow", "pydicom")


class Training:
    """Checks the folder and the data when it is made. Nothing of an earlier run is removed until both pass."""

    def __init__(
        self,
        settings: TrainSettings,
        config: dict[str, Any],
        folder: RunFolder,
        transform: Callable,
        shape: Sequence[int],
    ) -> None:
        self.settings, self.folder = settings, folder
        self.features = transform if isinstance(transform, FrozenFeatures) else None
        self.record: dict[str, Any] = {
            "finished": False,
            "synthetic": settings.manifest is None,
            "settings": settings.model_dump(mode="json"),
            "versions": {"fas_monai": __version__, "python": platform.python_version()}
            | {package: version(package) for package in _PACKAGES},
            "config": config,
        }
        keep_freed_memory()
        with folder.locked():
            earlier = run_to_continue(folder, settings, self.record)
            self.cohort = Cohort(settings, folder, transform, shape)
        self.resumes, self.group_names = earlier is not None, self.cohort.manifest.groups.names
        self.record |= {"groups": self.group_names, "data_fingerprint": self.cohort.fingerprint}
        if earlier:
            check_same_data(folder, earlier, self.cohort)

    def adapt(self, network: Classifier) -> torch.nn.Module:
        """Fit a new network to the cohort: the scale of frozen features, and the copies that `transfer` needs."""
        network.views = 1  # For each epoch's validation, which would otherwise take as long as the epoch.
        if self.features:
            samples = torch.stack([self.features(item)["image"] for item in self.cohort.items("train")])
            network.standardise.fit(samples)  # type: ignore[operator]
        if self.settings.method != "transfer":
            return network
        logger.warning("A transfer model needs each image's group when it is used, and cannot be exported.")
        return GroupClassifier(network, len(self.group_names))

    def run(self, trainer: SupervisedTrainer, keeper: EpochKeeper, tester: SupervisedEvaluator) -> None:
        with self.folder.locked(), warnings.catch_warnings():
            # The report says which groups have no AUC, by name. Here they are codes.
            warnings.filterwarnings("ignore", "ES-AUC is undefined|These groups lack a class")
            # The schedule counts batches, also those of which only the gradients are kept.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            if self.resumes:
                keeper.restore(trainer)
                fit_trainer(trainer, self.settings, self.record["config"])
            if processes.leads():
                self._begin(trainer)
            if trainer.state.epoch < trainer.state.max_epochs:
                trainer.run()
            self._finish(trainer.network, keeper, tester)

    def _begin(self, trainer: SupervisedTrainer) -> None:
        folder, cohort, manifest = self.folder, self.cohort, self.cohort.manifest
        if not self.resumes:
            folder.clear()
        self.record |= {"device": str(trainer.state.device), "processes": processes.count()}
        self.record["design"] = asdict(getattr(trainer.network, "design", self.settings.design()))
        self.record["train_images"] = {"all": len(cohort.places("train")), "groups": cohort.counts()}
        self.record["appearance"] = appearance(manifest, cohort.places("train"), self.settings.spatial_dims)
        folder.write_record(self.record)
        save_tensors(cohort.content, folder.rows)
        rows = manifest.table.frame
        write_csv(rows if manifest.split is not None else rows.assign(split=cohort.split), folder.split)
        sizes = ", ".join(f"{len(cohort.places(name)):,} {name}" for name in ("train", "val", "test"))
        where = f"{processes.count()} processes" if processes.count() > 1 else trainer.state.device
        logger.info("Training on %s with --method %s: %s images.", where, self.settings.method, sizes)

    def _calibrate(self, network: Any, validator: SupervisedEvaluator) -> np.ndarray:
        """Store the calibration and the threshold in the network. Returns the calibrated validation logits."""
        manifest, places = self.cohort.manifest, self.cohort.places("val")
        logits, labels = score_rows(validator, "Calibrating", manifest, places), manifest.labels[places]
        network.calibration.copy_(torch.tensor(fit_platt(logits, labels)))
        slope, intercept = network.calibration.cpu().numpy()
        logits = (logits.astype(np.float32) * slope + intercept).astype(np.float64)
        threshold = choose_threshold(expit(logits), labels, self.settings.specificity, self.settings.sensitivity)
        network.threshold.fill_(threshold)
        self.record |= {"calibration": {"slope": float(slope), "intercept": float(intercept)}, "threshold": threshold}
        self.record["val_auc"] = validator.state.metrics["val_auc"]
        return logits

    def _finish(self, network: torch.nn.Module, keeper: EpochKeeper, tester: SupervisedEvaluator) -> None:
        folder, settings, manifest, record = self.folder, self.settings, self.cohort.manifest, self.record
        network.load_state_dict(keeper.best_weights)
        for module in network.modules():
            if isinstance(module, Classifier):
                module.views = module.design.views
        val_logits, places = self._calibrate(network, keeper.validator), self.cohort.places("test")
        with Probe(network, keep_features=settings.save_features) as probe:
            test_logits = score_rows(tester, "Testing", manifest, places)
        features = probe.features()
        if not processes.leads():
            return
        save_tensors({name: tensor.cpu() for name, tensor in network.state_dict().items()}, folder.model)
        if self.features:
            self.features.keep_weights(folder.backbone)
        write_predictions(manifest, self.cohort.places("val"), val_logits, folder.validation)
        write_predictions(manifest, places, test_logits, folder.predictions)
        if features is not None:
            with replacing(folder.features) as scratch:
                np.save(scratch, features)
        record["weighting"] = weighting_of(keeper.history[-1], self.group_names)
        trained, fixed = count_parameters(network)
        record["costs"] = {
            "parameters": trained + fixed + (self.features.parameters if self.features else 0),
            "trained_parameters": trained,
            "training_seconds": None if math.isnan(keeper.seconds) else keeper.seconds,
            "seconds_per_image": probe.seconds / probe.images
            + (self.features.seconds_per_image if self.features else 0),
        }
        figures = keeper.best_epoch, record["val_auc"], record["threshold"]
        logger.info("Kept epoch %d, with validation AUC %.4f. Threshold %.4f.", *figures)
        data = "SYNTHETIC phantoms" if record["synthetic"] else settings.finding.name
        title = f"{settings.bundle} ({settings.method}), {data}: test split"
        if settings.report:
            report(manifest, folder.predictions, record["threshold"], settings.replicates, title)
        folder.finish(record | {"best_epoch": keeper.best_epoch})
