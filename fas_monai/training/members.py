"""An ensemble's run: the config's trainer once for each member, and then one calibration, test and report."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from monai.engines import SupervisedTrainer

from fas_monai.networks.ensemble import ensemble_of
from fas_monai.runs.record import MemberRecord
from fas_monai.training.epochs import EpochKeeper
from fas_monai.training.finishing import TrainedNetwork
from fas_monai.training.job import Training

logger = logging.getLogger(__name__)


class Member(Training):
    """The ensemble's job with a seed of its own. It shares the cohort, so all members have the same patients.

    Attributes:
        trained: its network, once the config has run.
    """

    trained: TrainedNetwork

    def __init__(self, ensemble: Training, number: int, seed: int) -> None:
        vars(self).update(vars(ensemble))
        self._ensemble, self._number = ensemble, number
        self.folder, self.samples = ensemble.folder.member(number), replace(ensemble.samples, seed=seed)
        self.settings = ensemble.settings.model_copy(update={"seed": seed, "output_dir": self.folder.checkpoint.parent})
        self.method = self.settings.training_method

    def run(self, trainer: SupervisedTrainer, keeper: EpochKeeper) -> None:
        """A member that has had all its epochs only takes its best weights from its checkpoint."""
        self.trained = self.train(trainer, keeper)
        self.trained.network.cpu().zero_grad()  # The next member needs the device's memory.

    def begin(self) -> None:
        if self._number == 1:
            self._ensemble.begin()


def _merged(remarks: Sequence[list[str]]) -> list[str]:
    """What all members say stands once, and anything else names its member."""
    common = [text for text in remarks[0] if all(text in others for others in remarks)]
    return common + [f"Member {n}: {text}" for n, own in enumerate(remarks, 1) for text in own if text not in common]


def train_ensemble(job: Training, run_config: Callable[[Member], object]) -> None:
    """`run_config` evaluates the running config with a member in the place of its job."""
    seeds = job.settings.member_seeds
    job.cohort  # noqa: B018 - It takes the folder's lock itself, and the members copy it.
    members = [Member(job, number, seed) for number, seed in enumerate(seeds, 1)]
    with job.running():
        for number, member in enumerate(members, 1):
            logger.info("Member %d of %d, with seed %d.", number, len(members), member.settings.seed)
            run_config(member)
            gc.collect()  # Its optimiser and its loader's workers go with its trainer.
        networks, epochs, seconds, notes, cautions = zip(*(member.trained for member in members), strict=True)
        job.record.members = [MemberRecord(seed=seed, best_epoch=e) for seed, e in zip(seeds, epochs, strict=True)]
        note = f"The model is an ensemble: the mean logit of {len(seeds)} networks, of seeds {seeds[0]} to {seeds[-1]}."
        network = ensemble_of(networks).to(job.device)
        job.finish(TrainedNetwork(network, None, sum(seconds), [note, *_merged(notes)], _merged(cautions)))
