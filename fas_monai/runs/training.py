"""A training run from its checks to its report. The training itself is the config's `SupervisedTrainer`."""

import logging
import platform
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from scipy.special import expit

from fas_monai import __version__
from fas_monai.errors import InputError, listing
from fas_monai.runs.calibration import choose_threshold, fit_platt
from fas_monai.runs.cohort import Cohort
from fas_monai.runs.epochs import EpochKeeper
from fas_monai.runs.folder import RunFolder, save_tensors
from fas_monai.runs.scoring import report, score_rows, write_predictions
from fas_monai.runs.settings import TrainSettings
from fas_monai.tables.writing import write_csv

logger = logging.getLogger(__name__)

# These may differ when a run continues. The data are compared by content, wherever they lie.
_MAY_CHANGE = {"output_dir", "manifest", "dataset_dir", "weights", "num_workers", "overwrite", "replicates"}
_MAY_CHANGE |= {"device", "bundle_root"}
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
        if changed := [key for key in now if key not in _MAY_CHANGE and then.get(key, now[key]) != now[key]]:
            named = [f"{key} (it was {then[key]!r})" for key in changed if key in earlier["settings"]]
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

    def _calibrate(self, network: Any, validator: SupervisedEvaluator) -> float:
        """Store the calibration and the threshold in the network, and return the threshold."""
        manifest, places = self.cohort.manifest, self.cohort.places("val")
        logits, labels = score_rows(validator, "Calibrating", manifest, places), manifest.labels[places]
        network.calibration.copy_(torch.tensor(fit_platt(logits, labels)))
        slope, intercept = network.calibration.cpu().numpy()
        logits = (logits.astype(np.float32) * slope + intercept).astype(np.float64)
        threshold = choose_threshold(expit(logits), labels, self.settings.specificity, self.settings.sensitivity)
        network.threshold.fill_(threshold)
        write_predictions(manifest, places, logits, self.folder.validation)
        self.record |= {"calibration": {"slope": float(slope), "intercept": float(intercept)}, "threshold": threshold}
        return threshold

    def _finish(self, network: torch.nn.Module, keeper: EpochKeeper, tester: SupervisedEvaluator) -> None:
        folder, settings, manifest = self.folder, self.settings, self.cohort.manifest
        network.load_state_dict(keeper.best_weights)
        threshold = self._calibrate(network, keeper.validator)
        save_tensors({name: tensor.cpu() for name, tensor in network.state_dict().items()}, folder.model)
        places = self.cohort.places("test")
        write_predictions(manifest, places, score_rows(tester, "Testing", manifest, places), folder.predictions)
        val_auc = keeper.history[keeper.best_epoch - 1]["val_auc"]
        logger.info("Kept epoch %d, with validation AUC %.4f. Threshold %.4f.", keeper.best_epoch, val_auc, threshold)
        data = "SYNTHETIC phantoms" if self.record["synthetic"] else settings.finding.name
        title = f"{settings.bundle} ({settings.method}), {data}: test split"
        report(manifest, folder.predictions, threshold, settings.replicates, title)
        folder.write_record(self.record | {"finished": True, "best_epoch": keeper.best_epoch, "val_auc": val_auc})
        folder.remove_scratch()
