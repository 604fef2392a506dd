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
from fas_monai.errors import InputError, listing
from fas_monai.networks import Classifier, GroupClassifier
from fas_monai.runs.calibration import choose_threshold, fit_platt
from fas_monai.runs.cohort import Cohort, appearance
from fas_monai.runs.costs import Probe, count_parameters
from fas_monai.runs.epochs import EpochKeeper
from fas_monai.runs.features import FrozenFeatures
from fas_monai.runs.folder import FORMAT_VERSION, RunFolder, save_tensors
from fas_monai.runs.scoring import report, score_rows, write_predictions
from fas_monai.runs.settings import TrainSettings
from fas_monai.tables.writing import write_csv

logger = logging.getLogger(__name__)

# These may differ when a run continues. The data are compared by content, wherever they lie.
_MAY_CHANGE = {"output_dir", "manifest", "dataset_dir", "weights", "num_workers", "overwrite", "replicates"}
_MAY_CHANGE |= {"device", "bundle_root", "cache_dir", "views", "report", "save_features"}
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
        earlier = self._run_to_continue()
        self.resumes = earlier is not None
        with folder.locked():
            self.cohort = Cohort(settings, folder, transform, shape)
        self.group_names = self.cohort.manifest.groups.names
        self.record |= {"groups": self.group_names, "data_fingerprint": self.cohort.fingerprint}
        if earlier and earlier["data_fingerprint"] != self.cohort.fingerprint:
            raise self._differs("the images, labels, groups or split")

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

    def _differs(self, what: str) -> InputError:
        return InputError(
            f"{self.folder.path} holds an unfinished run that differs in {what}. "
            "Repeat its command to continue it, pass another --output_dir, or pass --overwrite true to start again."
        )

    def _run_to_continue(self) -> dict[str, Any] | None:
        folder = self.folder
        if self.settings.manifest in folder.outputs():
            raise InputError(f"The run would replace its own manifest, {self.settings.manifest}: move or copy it.")
        if self.settings.overwrite:
            return None
        advice = "Pass another --output_dir, or --overwrite true to replace it."
        earlier = folder.read_record()
        if earlier is None:
            if taken := [path for path in folder.outputs() if path.exists()]:
                raise InputError(f"{taken[0]} is in the way. {advice}")
            return None
        if earlier["finished"]:
            raise InputError(f"{folder.path} holds a finished run. {advice}")
        if not folder.checkpoint.exists():
            return None
        then, now = (record["config"] | record["settings"] for record in (earlier, self.record))
        if earlier["format_version"] < FORMAT_VERSION:
            # The shipped configs are wired differently now, and the newer flags had their defaults then.
            then = {"augment": then.get("augment")} | TrainSettings(**earlier["settings"]).model_dump(mode="json")
        if changed := [key for key in now if key not in _MAY_CHANGE and then.get(key, now[key]) != now[key]]:
            named = [f"{key} (it was {then[key]!r})" for key in changed if key in self.record["settings"]]
            raise self._differs(listing(named or changed))
        return earlier

    def run(self, trainer: SupervisedTrainer, keeper: EpochKeeper, tester: SupervisedEvaluator) -> None:
        folder, manifest = self.folder, self.cohort.manifest
        with folder.locked(), warnings.catch_warnings():
            # The report says which groups have no AUC, by name. Here they are codes.
            warnings.filterwarnings("ignore", "ES-AUC is undefined|These groups lack a class")
            if self.resumes:
                keeper.restore(trainer)
            else:
                folder.clear()
            self.record["device"] = str(trainer.state.device)
            self.record["design"] = asdict(getattr(trainer.network, "design", self.settings.design()))
            self.record["train_images"] = {"all": len(self.cohort.places("train")), "groups": self.cohort.counts()}
            paths = [manifest.paths[place] for place in self.cohort.places("train")]
            self.record["appearance"] = appearance(paths, self.settings.spatial_dims)
            folder.write_record(self.record)
            rows = manifest.table.frame
            write_csv(rows if manifest.split is not None else rows.assign(split=self.cohort.split), folder.split)
            sizes = ", ".join(f"{len(self.cohort.places(name)):,} {name}" for name in ("train", "val", "test"))
            logger.info(
                "Training on %s with --method %s: %s images.", trainer.state.device, self.settings.method, sizes
            )
            if trainer.state.epoch < trainer.state.max_epochs:
                trainer.run()
            self._finish(trainer.network, keeper, tester)

    def _calibrate(self, network: Any, validator: SupervisedEvaluator) -> tuple[float, float]:
        """Store the calibration and the threshold in the network. Returns the threshold and the validation AUC."""
        manifest, places = self.cohort.manifest, self.cohort.places("val")
        logits, labels = score_rows(validator, "Calibrating", manifest, places), manifest.labels[places]
        network.calibration.copy_(torch.tensor(fit_platt(logits, labels)))
        slope, intercept = network.calibration.cpu().numpy()
        logits = (logits.astype(np.float32) * slope + intercept).astype(np.float64)
        threshold = choose_threshold(expit(logits), labels, self.settings.specificity, self.settings.sensitivity)
        network.threshold.fill_(threshold)
        write_predictions(manifest, places, logits, self.folder.validation)
        self.record |= {"calibration": {"slope": float(slope), "intercept": float(intercept)}, "threshold": threshold}
        return threshold, validator.state.metrics["val_auc"]

    def _finish(self, network: torch.nn.Module, keeper: EpochKeeper, tester: SupervisedEvaluator) -> None:
        folder, settings, manifest = self.folder, self.settings, self.cohort.manifest
        network.load_state_dict(keeper.best_weights)
        for module in network.modules():
            if isinstance(module, Classifier):
                module.views = module.design.views
        threshold, val_auc = self._calibrate(network, keeper.validator)
        save_tensors({name: tensor.cpu() for name, tensor in network.state_dict().items()}, folder.model)
        if self.features:
            self.features.keep_weights(folder.backbone)
        places = self.cohort.places("test")
        with Probe(network, keep_features=settings.save_features) as probe:
            write_predictions(manifest, places, score_rows(tester, "Testing", manifest, places), folder.predictions)
        probe.save_features(folder.features)
        trained, fixed = count_parameters(network)
        self.record["costs"] = {
            "parameters": trained + fixed + (self.features.parameters if self.features else 0),
            "trained_parameters": trained,
            "training_seconds": None if math.isnan(keeper.seconds) else keeper.seconds,
            "seconds_per_image": probe.seconds / len(places)
            + (self.features.seconds_per_image if self.features else 0),
        }
        logger.info("Kept epoch %d, with validation AUC %.4f. Threshold %.4f.", keeper.best_epoch, val_auc, threshold)
        data = "SYNTHETIC phantoms" if self.record["synthetic"] else settings.finding.name
        title = f"{settings.bundle} ({settings.method}), {data}: test split"
        if settings.report:
            report(manifest, folder.predictions, threshold, settings.replicates, title)
        folder.write_record(self.record | {"finished": True, "best_epoch": keeper.best_epoch, "val_auc": val_auc})
        folder.remove_scratch()
