"""The images of a training run: checked, split and admitted."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ignite.distributed as idist
import numpy as np
import torch
from torch.utils.data import DataLoader

from fas_monai.core import processes
from fas_monai.core.backends import single_thread
from fas_monai.core.errors import listing
from fas_monai.core.files import digest
from fas_monai.images.admission import SEEN, Admission, Verdict, describe
from fas_monai.images.decode import AsStored
from fas_monai.runs.migrations.unfinished import UnfinishedFormat3
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.splits import SHARES, fold_splits, share_of_patients, split_by_patient
from fas_monai.training.datasets.cache import PreparedImages, image_item
from fas_monai.training.datasets.features import FrozenFeatures
from fas_monai.training.datasets.loading import Attempt, Attempts
from fas_monai.training.datasets.measurements import WORTH_WORKERS, MeasurementCache, measure_images


@dataclass(frozen=True)
class Selection:
    """How the rows are split where the manifest does not say, and which of the training patients are kept."""

    split_seed: int = 0
    train_fraction: float = 1.0
    fraction_group: str | None = None
    seed: int = 0
    folds: int | None = None
    fold: int | None = None


def _digest(attempt: Attempt) -> tuple[str, str]:
    return attempt.problem, hashlib.sha256(attempt.image.numpy().tobytes()).hexdigest()


class Cohort:
    """Adds every fault of the images and of the splits to the manifest's `problems`, for the caller to raise.

    Args:
        images: gives an item its network's input, and fills its cache here.
        image_size: by which admission judges an image.
        as_stored: for a run that reads NIfTI without its affine.
        format_3_run: for the unfinished run of an earlier release.
        scene_tests: for one that began with the hand-set tests of `admission.scene`.
    """

    def __init__(
        self,
        manifest: Manifest,
        images: PreparedImages | FrozenFeatures,
        image_size: Sequence[int],
        selection: Selection,
        num_workers: int = 0,
        as_stored: AsStored | None = None,
        format_3_run: UnfinishedFormat3 | None = None,
        scene_tests: bool = False,
    ) -> None:
        self.manifest, self.as_stored, self.format_3_run = manifest, as_stored, format_3_run
        self._items = items = [image_item(path, as_stored) for path in manifest.paths]
        threads = torch.get_num_threads()
        workers = max(num_workers, min(threads, 16) if threads > 1 else 0)
        self.prepared = prepared = images.images if isinstance(images, FrozenFeatures) else images
        self.shape = prepared.shape(items)
        if isinstance(images, FrozenFeatures):
            images.fill(items, num_workers)  # This measures the images that it decodes.
        else:
            images.make_room(items, self.shape)
        self.measurements = measure_images(items, prepared, MeasurementCache(prepared.kind, images.folder), workers)
        self.split = self._split(selection)
        self._used = self._thinned(selection)
        training = [self.measurements[row] for row in np.flatnonzero(self.split == "train")]
        self.appearance = describe(training, has_detector=not scene_tests)
        if prepared.preparation.fixed_scale:
            self.appearance["fixed_scale"] = True
        self.verdicts = self._admit(Admission(image_size, self.appearance, image_kind=prepared.kind.name))
        if isinstance(images, FrozenFeatures):
            digests = self._prepare(Attempts(items, images, (images.width,)), 0)
        else:
            many = images.count_uncached(items) > WORTH_WORKERS
            digests = self._prepare(Attempts(items, images, self.shape), workers if many else num_workers)
        self._check_classes()
        if format_3_run:
            digests = format_3_run.digests(digests, [image.reframed for image in self.measurements])
        labels = manifest.labels if manifest.task.outputs == 1 else np.nan_to_num(manifest.targets, nan=-2)
        facts = {"split": self.split, "label": labels, "group": manifest.groups.codes}
        self.content = {"image": digests} | {name: column.tolist() for name, column in facts.items()}
        self.fingerprint = hashlib.sha256(repr(tuple(self.content.values())).encode()).hexdigest()

    @property
    def rows_fingerprint(self) -> str:
        """The same for every fold of the same data."""
        return digest(([self.content[name] for name in ("image", "label", "group")], self.manifest.people().tolist()))

    def _split(self, selection: Selection) -> np.ndarray:
        manifest, split = self.manifest, self.manifest.split
        if split is None:
            copies = None if self.format_3_run else [image.content for image in self.measurements]
            rows = manifest.people(), manifest.strata, manifest.groups.codes, selection.split_seed, copies
            folds, fold = selection.folds, selection.fold
            split = fold_splits(*rows, folds)[fold - 1] if folds and fold else split_by_patient(*rows)
        return self.format_3_run.keep_split_and_groups(manifest, split) if self.format_3_run else split

    def _thinned(self, selection: Selection) -> np.ndarray:
        """Which rows stay once the training set, or one group's part of it, is cut to its fraction."""
        manifest, cut = self.manifest, self.split == "train"
        if selection.fraction_group is not None:
            cut &= manifest.groups.codes == manifest.group_code(selection.fraction_group)
        used = np.ones(len(cut), bool)
        if selection.train_fraction < 1:
            people, labels = manifest.people()[cut], manifest.strata[cut]
            used[cut] = share_of_patients(people, labels, selection.train_fraction, selection.seed)
        return used

    def contents(self, *splits: str) -> set[str]:
        return {self.measurements[row].content for row in np.flatnonzero(np.isin(self.split, splits))} - {""}

    def _admit(self, admission: Admission) -> list[Verdict]:
        """An unreadable file stops the run, unless the manifest puts it in the test split: there it is refused."""
        manifest, verdicts = self.manifest, []
        seen = {"val": self.contents("train"), "test": self.contents("train", "val")}
        for row, (measurements, split) in enumerate(zip(self.measurements, self.split, strict=True)):
            is_tested = manifest.split is not None and split == "test" and manifest.has_image(row)
            if measurements.unreadable and not is_tested:
                manifest.add_image_problem(row, measurements.problem)
            verdicts.append(SEEN if measurements.content in seen.get(split, ()) else admission.judge(measurements))
        return verdicts

    def _prepare(self, attempts: Attempts, num_workers: int) -> list[str]:
        """Each prepared image's digest. An image that is not cached yet is decoded here."""
        share, found = processes.share(attempts), []
        loader = DataLoader(attempts, None, sampler=share, num_workers=num_workers, collate_fn=_digest)  # type: ignore[arg-type]
        with single_thread(), processes.progress_bar("Preparing images", len(share)) as bar:
            for result in loader:
                found.append(result)
                bar.update()
        found = processes.gathered(found)
        for row, (problem, _) in enumerate(found):
            if problem and self.verdicts[row].status == "ok":
                self.manifest.add_image_problem(row, problem)
            elif problem and self.split[row] == "train" and self.verdicts[row].status == "ungradable":
                self.verdicts[row] = Verdict("refused", problem)
        return [content for _, content in found]

    def _check_classes(self) -> None:
        """Training needs both classes of every view, and validation of those that pick the epoch."""
        problems, task, views = self.manifest.problems, self.manifest.task, self.manifest.task.views
        needed = {"train": views, "val": [view for view in views if view.output in task.selecting], "test": views[:1]}
        readable = np.array([not image.unreadable for image in self.measurements])
        for name in SHARES:
            for view in needed[name]:
                labels, of_view = self.manifest.targets[:, view.output], f" for {view.name}" * (len(views) > 1)
                for label, kind in enumerate(("negative", "positive")):
                    rows = np.flatnonzero((self.split == name) & (labels == label))
                    if not len(rows):
                        problems.add(-1, f"the {name} split has no {kind} rows{of_view}")
                    elif label not in labels[self.admitted_rows(name)] and readable[rows].any():
                        reasons = listing(dict.fromkeys(str(self.verdicts[row]) for row in rows), most=3)
                        problems.add(-1, f"no {kind} image of the {name} split can be used{of_view} ({reasons})")
            if 0 < len(self.admitted_rows(name)) < idist.get_world_size():
                problems.add(-1, f"the {name} split has fewer rows than the {idist.get_world_size()} processes")

    def rows(self, split: str) -> np.ndarray:
        """The indices in the manifest of all the split's rows."""
        return np.flatnonzero((self.split == split) & self._used)

    def admitted_rows(self, split: str) -> np.ndarray:
        """The rows that the network sees. Training keeps its ungradable images, and only `ok` ones are scored."""
        kept = {"ok", "ungradable", *["refused"] * bool(self.format_3_run)} if split == "train" else {"ok"}
        return np.array([row for row in self.rows(split) if self.verdicts[row].status in kept], int)

    def statuses(self) -> dict[str, dict[str, int]]:
        """How many images of each split have each status."""
        return {name: dict(Counter(self.verdicts[row].status for row in self.rows(name))) for name in SHARES}

    def notes(self) -> list[str]:
        """Sentences on the ungradable images, and on each reason for which training or validation refuses some."""
        counts = [of_split.get("ungradable", 0) for of_split in self.statuses().values()]
        text = "Ungradable images: {:,} in training, which keeps them, {:,} in validation and {:,} in the test split."
        rows: dict[tuple[str, str], list[int]] = {}
        for name in ("train", "val"):
            for row in np.setdiff1d(self.rows(name), self.admitted_rows(name)):
                if self.verdicts[row].status == "refused":
                    rows.setdefault((name, self.verdicts[row].reason), []).append(self.manifest.rows[row])
        return [text.format(*counts)] * any(counts) + [
            f"Left out of the {name} split, since {reason}: {len(left):,} (manifest rows {listing(left, most=5)})."
            for (name, reason), left in rows.items()
        ]

    def items(self, split: str) -> list[dict[str, Any]]:
        """The split as a MONAI data list."""
        targets, groups = self.manifest.targets, self.manifest.groups.codes
        return [
            self._items[row] | {"label": targets[row], "group": int(groups[row]), "index": index}
            for index, row in enumerate(self.admitted_rows(split))
        ]
