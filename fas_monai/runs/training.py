"""A training run from its checks to its report. The training itself is the config's `SupervisedTrainer`."""

import logging
import math
import platform
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from scipy.special import expit

from fas_monai import __version__
from fas_monai.files import replacing, write_text
from fas_monai.networks import Classifier, GroupClassifier
from fas_monai.runs import processes
from fas_monai.runs.backends import fixed_kernels, for_training
from fas_monai.runs.calibration import choose_threshold, fit_platt
from fas_monai.runs.cohort import Cohort
from fas_monai.runs.costs import Probe, count_parameters
from fas_monai.runs.epochs import EpochKeeper
from fas_monai.runs.features import FrozenFeatures
from fas_monai.runs.folder import RunFolder, save_tensors
from fas_monai.runs.migrations import migrate
from fas_monai.runs.outcome import Outcome, label_of
from fas_monai.runs.resuming import check_same_data, fit_trainer, run_to_continue
from fas_monai.runs.scoring import Result, report, score_rows, write_predictions
from fas_monai.runs.settings import TrainSettings
from fas_monai.runs.weighting import describe_weighting, weighting_of
from fas_monai.tables.status import marked_synthetic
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
        with folder.locked():
            folder.check_free(settings.manifest, settings.weights, phantoms=settings.manifest is None)
            earlier = run_to_continue(folder, settings, self.record)
            self.cohort = Cohort(settings, folder, transform, shape, earlier)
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
        with self.folder.locked(), for_training(self.settings.repeatable), warnings.catch_warnings():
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
                with keeper.while_training:
                    trainer.run()
            self._finish(trainer.network, keeper, tester)

    def _begin(self, trainer: SupervisedTrainer) -> None:
        folder, cohort, manifest = self.folder, self.cohort, self.cohort.manifest
        if not self.resumes:
            folder.clear()
        self.record |= {"device": str(trainer.state.device), "processes": processes.count()}
        self.record["design"] = asdict(getattr(trainer.network, "design", self.settings.design()))
        self.record["train_images"] = {"all": len(cohort.places("train")), "groups": cohort.counts()}
        self.record |= {"appearance": cohort.appearance, "statuses": cohort.statuses(), "label": label_of(manifest)}
        self.record |= {} if cohort.takes_all else {"orientation": cohort.as_stored}
        folder.write_record(self.record)
        save_tensors(cohort.content, folder.rows)
        rows = manifest.table.frame
        rows = rows if manifest.split is not None else rows.assign(split=cohort.split)
        write_csv(marked_synthetic(rows) if self.record["synthetic"] else rows, folder.split)
        sizes = ", ".join(f"{len(cohort.places(name)):,} {name}" for name in ("train", "val", "test"))
        where = f"{processes.count()} processes" if processes.count() > 1 else trainer.state.device
        logger.info("Training on %s with --method %s: %s images.", where, self.settings.method, sizes)
        for sentence in self._admission_notes():
            logger.warning(sentence)

    def _admission_notes(self) -> list[str]:
        counts = [own.get("ungradable", 0) for own in self.record["statuses"].values()]
        text = "Ungradable images: {:,} in training, which keeps them, {:,} in validation and {:,} in the test split."
        return [*[text.format(*counts)] * any(counts), *self.cohort.left_out()]

    def _write_results(self, split: str, logits: np.ndarray, path: Path) -> list[Result]:
        cohort, scored = self.cohort, dict(zip(self.cohort.places(split), logits, strict=True))
        results = [Result(cohort.verdicts[place], scored.get(place, np.nan)) for place in cohort.rows(split)]
        write_predictions(cohort.manifest, cohort.rows(split), results, path, self.record["synthetic"])
        return results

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
        with fixed_kernels(), Probe(network, keep_features=settings.save_features) as probe:
            test_logits = score_rows(tester, "Testing", manifest, places)
        features = probe.features()
        if not processes.leads():
            return
        save_tensors({name: tensor.cpu() for name, tensor in network.state_dict().items()}, folder.model)
        if self.features:
            self.features.keep_weights(folder.backbone)
        self._write_results("val", val_logits, folder.validation)
        results = self._write_results("test", test_logits, folder.predictions)
        write_text(folder.seen, "\n".join(sorted(self.cohort.contents("train", "val"))))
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
        if settings.report:
            outcome, weighting = Outcome.of(migrate(record)), describe_weighting(record)
            data = "SYNTHETIC phantoms" if record["synthetic"] else outcome.title
            notes = [outcome.sentence, *self._admission_notes(), *weighting["notes"]]
            options = {"threshold": record["threshold"], "replicates": settings.replicates}
            options["title"] = f"{settings.bundle} ({settings.method}), {data}: test split"
            report(manifest, folder.predictions, results, notes, weighting["cautions"], **options)
        folder.finish(record | {"best_epoch": keeper.best_epoch, "orientation": self.cohort.as_stored})
