"""The images of a training run, checked and split."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from fas_monai.data.appearance import SAMPLE, describe
from fas_monai.data.decode import decode
from fas_monai.data.manifest import Manifest
from fas_monai.data.phantoms import write_phantoms
from fas_monai.data.split import SHARES, share_of_patients, split_by_patient
from fas_monai.errors import InputError, listing
from fas_monai.runs import processes
from fas_monai.runs.cache import Cachedd
from fas_monai.runs.dataset import ImageDataset
from fas_monai.runs.features import FrozenFeatures
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.settings import TrainSettings

logger = logging.getLogger(__name__)

_WORTH_WORKERS = 200


def _digest(item: dict[str, Any]) -> tuple[str, str]:
    return item["problem"], hashlib.sha256(item["image"].numpy().tobytes()).hexdigest()


def appearance(manifest: Manifest, places: np.ndarray, spatial_dims: int) -> dict[str, Any]:
    """What a sample of these rows' images looks like."""
    sample = np.random.default_rng(0).permutation(places)[:SAMPLE]
    return describe(decode(manifest.paths[place], spatial_dims) for place in sample)


class Cohort:
    """Raises one error with every problem of the manifest and its images."""

    def __init__(self, settings: TrainSettings, folder: RunFolder, transform: Callable, shape: Sequence[int]) -> None:
        if not settings.manifest:
            logger.warning("No --manifest: training on SYNTHETIC phantoms. The results say nothing about patients.")
            if processes.leads():
                write_phantoms(folder.phantoms, settings.spatial_dims)
            processes.wait_for_all()
        path = settings.manifest or folder.phantoms / "manifest.csv"
        layout = settings.layout()
        table = layout.read(path, settings.encoding if settings.manifest else None)
        if not settings.attribute and (settings.method != "plain" or settings.select_by != "auc"):
            columns = listing(table.header, most=60)
            raise InputError(f"Name the column of the groups with --attribute. The manifest's columns are {columns}.")
        self.manifest = manifest = Manifest(table, layout, settings.dataset_dir or path.parent)
        self.split = manifest.split if manifest.split is not None else self._new_split(settings.split_seed)
        if isinstance(transform, FrozenFeatures):
            transform.fill(manifest.paths)
            shape = (transform.width,)
        self._used = self._thinned(settings)
        digests = self._read_images(transform, shape, settings.num_workers)
        self._check_classes(settings)
        manifest.problems.raise_any()
        self._warn_of_copies(digests)
        facts = {"split": self.split, "label": manifest.labels, "group": manifest.groups.codes}
        self.content = {"image": digests} | {name: column.tolist() for name, column in facts.items()}
        self.fingerprint = hashlib.sha256(repr(tuple(self.content.values())).encode()).hexdigest()

    def _new_split(self, seed: int) -> np.ndarray:
        return split_by_patient(self.manifest.people(), self.manifest.labels, self.manifest.groups.codes, seed)

    def _thinned(self, settings: TrainSettings) -> np.ndarray:
        """Which rows stay once the training set, or one group's part of it, is cut to --train_fraction."""
        manifest, cut = self.manifest, self.split == "train"
        if settings.fraction_group is not None:
            cut &= manifest.groups.codes == manifest.group_code(settings.fraction_group)
        used = np.ones(len(cut), bool)
        if settings.train_fraction < 1:
            people, labels = manifest.people()[cut], manifest.labels[cut]
            used[cut] = share_of_patients(people, labels, settings.train_fraction, settings.seed)
        return used

    def _read_images(self, transform: Callable, shape: Sequence[int], num_workers: int) -> list[str]:
        """Each image's digest. The processes and the cores share the decoding."""
        paths, threads = self.manifest.paths, torch.get_num_threads()
        if isinstance(transform, Cachedd) and transform.make_room(paths, shape) > _WORTH_WORKERS and threads > 1:
            num_workers = max(num_workers, min(threads, 16))
        dataset = ImageDataset([{"image": str(path)} for path in paths], transform, shape)
        own = processes.share(paths)
        loader = DataLoader(dataset, None, sampler=own, num_workers=num_workers, collate_fn=_digest)  # type: ignore[arg-type]
        found = []
        torch.set_num_threads(1)  # Rounding depends on the number of threads, and a digest must not.
        try:
            with processes.progress_bar("Checking images", len(own)) as bar:
                for result in loader:
                    found.append(result)
                    bar.update()
        finally:
            torch.set_num_threads(threads)
        found = processes.gathered(found)
        for place, (problem, _) in enumerate(found):
            if problem:
                self.manifest.add_image_problem(place, problem)
        return [digest for _, digest in found]

    def _check_classes(self, settings: TrainSettings) -> None:
        labels, codes, problems = self.manifest.labels, self.manifest.groups.codes, self.manifest.problems
        for name in SHARES:
            for label, kind in enumerate(("negative", "positive")):
                if not (labels[self.split == name] == label).any():
                    problems.add(-1, f"the {name} split has no {kind} rows")
            if 0 < len(self.places(name)) < processes.count():
                problems.add(-1, f"the {name} split has fewer rows than the {processes.count()} processes")
        if settings.method != "plain" and np.count_nonzero(self.counts()) < 2:
            problems.add(-1, f"--method {settings.method} needs two known groups or more in the train split")
        with_class = [set(codes[(self.split == "val") & (labels == label)]) - {-1} for label in (0, 1)]
        if settings.select_by != "auc" and len(set.intersection(*with_class)) < 2:
            problems.add(-1, f"--select_by {settings.select_by} needs two groups with both classes in the val split")

    def _warn_of_copies(self, digests: list[str]) -> None:
        first: dict[str, int] = {}
        pairs = [(first.setdefault(digest, place), place) for place, digest in enumerate(digests)]
        rows = self.manifest.rows
        if leaks := [f"{rows[a]} and {rows[b]}" for a, b in pairs if self.split[a] != self.split[b]]:
            logger.warning("These rows hold one picture in two splits, which flatters the AUC: %s.", listing(leaks))

    def places(self, split: str) -> np.ndarray:
        return np.flatnonzero((self.split == split) & self._used)

    def counts(self) -> list[int]:
        """Each group's number of training images."""
        groups = self.manifest.groups
        return np.bincount(groups.codes[self.places("train")] + 1, minlength=len(groups.names) + 1)[1:].tolist()

    def items(self, split: str) -> list[dict[str, Any]]:
        """The split as a MONAI data list."""
        manifest = self.manifest
        return [
            {
                "image": str(manifest.paths[place]),
                "label": np.array([manifest.labels[place]], np.float32),
                "group": int(manifest.groups.codes[place]),
                "index": index,
            }
            for index, place in enumerate(self.places(split))
        ]
