"""The images of a training run: checked, split and admitted."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from fas_monai.admission import Admission, Verdict, describe
from fas_monai.data.manifest import Manifest
from fas_monai.data.phantoms import write_phantoms
from fas_monai.data.split import SHARES, share_of_patients, split_by_patient
from fas_monai.errors import InputError, listing
from fas_monai.runs import processes
from fas_monai.runs.cache import Cachedd, image_item
from fas_monai.runs.dataset import ImageDataset
from fas_monai.runs.features import FrozenFeatures
from fas_monai.runs.folder import RunFolder, load_tensors
from fas_monai.runs.orientation import stored_orientation
from fas_monai.runs.scoring import SEEN, has_image
from fas_monai.runs.settings import TrainSettings
from fas_monai.runs.signs import WORTH_WORKERS, signs_of

logger = logging.getLogger(__name__)


def _digest(item: dict[str, Any]) -> tuple[str, str]:
    return item["problem"], hashlib.sha256(item["image"].numpy().tobytes()).hexdigest()


def _read_manifest(settings: TrainSettings, folder: RunFolder, stored: bool) -> Manifest:
    if not settings.manifest:
        logger.warning("No --manifest: training on SYNTHETIC phantoms. The results say nothing about patients.")
        if processes.leads():
            write_phantoms(folder.phantoms, settings.spatial_dims)
        processes.wait_for_all()
    path, layout = settings.manifest or folder.phantoms / "manifest.csv", settings.layout()
    table = layout.read(path, settings.encoding if settings.manifest else None)
    if not settings.attribute and (settings.method != "plain" or settings.select_by != "auc"):
        columns = listing(table.header, most=60)
        raise InputError(f"Name the column of the groups with --attribute. The manifest's columns are {columns}.")
    return Manifest(table, layout, settings.dataset_dir or path.parent, stored=stored)


class Cohort:
    """Raises one error with every problem of the manifest and its images.

    Args:
        earlier: the record of the unfinished run that is being continued. One without an `orientation` began before
            images were admitted, and goes on with all its training images, read as they were.
    """

    def __init__(
        self,
        settings: TrainSettings,
        folder: RunFolder,
        transform: Callable,
        shape: Sequence[int],
        earlier: dict[str, Any] | None = None,
    ) -> None:
        self.takes_all = earlier is not None and "orientation" not in earlier
        self.manifest = manifest = _read_manifest(settings, folder, self.takes_all)
        self.as_stored = stored_orientation(earlier, lambda: manifest.paths) if earlier else None
        self._items = items = [image_item(path, self.as_stored) for path in manifest.paths]
        threads, cache = torch.get_num_threads(), getattr(transform, "folder", None)
        workers = max(settings.num_workers, min(threads, 16) if threads > 1 else 0)
        many = isinstance(transform, Cachedd) and transform.make_room(items, shape) > WORTH_WORKERS
        self.signs = signs_of(items, settings.spatial_dims, cache, workers)
        self.split = manifest.split if manifest.split is not None else self._new_split(settings.split_seed)
        if self.takes_all and earlier and folder.rows.exists():
            self._keep_as_begun(load_tensors(folder.rows), earlier["groups"])
        self._used = self._thinned(settings)
        self.appearance = describe([self.signs[place] for place in np.flatnonzero(self.split == "train")])
        self.verdicts = self._admit(Admission(settings.image_size, self.appearance))
        if isinstance(transform, FrozenFeatures):
            transform.fill(items)
            shape = (transform.width,)
        digests = self._prepare(transform, shape, workers if many else settings.num_workers)
        self._check_classes(settings)
        manifest.problems.raise_any()
        if self.takes_all and folder.rows.exists() and len(old := load_tensors(folder.rows)["image"]) == len(digests):
            digests = [then if s.reframed else now for then, now, s in zip(old, digests, self.signs, strict=True)]
        facts = {"split": self.split, "label": manifest.labels, "group": manifest.groups.codes}
        self.content = {"image": digests} | {name: column.tolist() for name, column in facts.items()}
        self.fingerprint = hashlib.sha256(repr(tuple(self.content.values())).encode()).hexdigest()

    def _new_split(self, seed: int) -> np.ndarray:
        manifest, copies = self.manifest, None if self.takes_all else [own.content for own in self.signs]
        return split_by_patient(manifest.people(), manifest.labels, manifest.groups.codes, seed, copies)

    def _keep_as_begun(self, rows: dict[str, list[Any]], names: list[str]) -> None:
        """The run began under other rules for patients, splits and groups. Its own split and groups still hold."""
        manifest = self.manifest
        if rows["label"] != manifest.labels.tolist():
            return
        # Today's groups may only merge those of then, or call them unknown.
        if len(set(zip(rows["group"], manifest.groups.codes, strict=True))) == len(set(rows["group"])):
            manifest.groups = replace(manifest.groups, codes=np.array(rows["group"]), names=names)
        if not manifest.table.find("split") and rows["split"] != self.split.tolist():
            manifest.split, self.split = None, np.array(rows["split"])
            manifest.cautions.append("The run began with a split that ignored a patient or split column: train again.")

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

    def contents(self, *splits: str) -> set[str]:
        return {self.signs[place].content for place in np.flatnonzero(np.isin(self.split, splits))} - {""}

    def _admit(self, admission: Admission) -> list[Verdict]:
        """A damaged file stops the run while it can still be mended. In a given test split it has a row like others."""
        manifest, verdicts = self.manifest, []
        seen = {"val": self.contents("train"), "test": self.contents("train", "val")}
        for place, (signs, split) in enumerate(zip(self.signs, self.split, strict=True)):
            is_tested = manifest.split is not None and split == "test" and has_image(manifest, place)
            if signs.unreadable and not is_tested:
                manifest.add_image_problem(place, signs.problem)
            verdicts.append(SEEN if signs.content in seen.get(split, ()) else admission.judge(signs))
        return verdicts

    def _prepare(self, transform: Callable, shape: Sequence[int], num_workers: int) -> list[str]:
        """Each prepared image's digest. The processes and the cores share the decoding."""
        own, threads = processes.share(self._items), torch.get_num_threads()
        dataset = ImageDataset(self._items, transform, shape)
        loader = DataLoader(dataset, None, sampler=own, num_workers=num_workers, collate_fn=_digest)  # type: ignore[arg-type]
        found = []
        torch.set_num_threads(1)  # Rounding depends on the number of threads, and a digest must not.
        try:
            with processes.progress_bar("Preparing images", len(own)) as bar:
                for result in loader:
                    found.append(result)
                    bar.update()
        finally:
            torch.set_num_threads(threads)
        found = processes.gathered(found)
        for place, (problem, _) in enumerate(found):
            if problem and self.verdicts[place].status == "ok":
                self.manifest.add_image_problem(place, problem)
            elif problem and self.split[place] == "train" and self.verdicts[place].status == "ungradable":
                self.verdicts[place] = Verdict("refused", problem)
        return [digest for _, digest in found]

    def _check_classes(self, settings: TrainSettings) -> None:
        labels, codes, problems = self.manifest.labels, self.manifest.groups.codes, self.manifest.problems
        for name in SHARES:
            for label, kind in enumerate(("negative", "positive")):
                rows = np.flatnonzero((self.split == name) & (labels == label))
                if not len(rows):
                    problems.add(-1, f"the {name} split has no {kind} rows")
                elif label not in labels[self.places(name)] and not all(self.signs[i].unreadable for i in rows):
                    reasons = listing(dict.fromkeys(str(self.verdicts[place]) for place in rows), most=3)
                    problems.add(-1, f"no {kind} image of the {name} split can be used ({reasons})")
            if 0 < len(self.places(name)) < processes.count():
                problems.add(-1, f"the {name} split has fewer rows than the {processes.count()} processes")
        if problems.found and any(signs.unreadable for signs in self.signs):
            return  # Until the images can be read, the groups' counts say nothing.
        if settings.method != "plain" and np.count_nonzero(self.counts()) < 2:
            problems.add(-1, f"--method {settings.method} needs two known groups or more in the train split")
        val = self.places("val")
        with_class = [set(codes[val[labels[val] == label]]) - {-1} for label in (0, 1)]
        if settings.select_by != "auc" and len(set.intersection(*with_class)) < 2:
            problems.add(-1, f"--select_by {settings.select_by} needs two groups with both classes in the val split")

    def rows(self, split: str) -> np.ndarray:
        """The places of all the split's rows."""
        return np.flatnonzero((self.split == split) & self._used)

    def places(self, split: str) -> np.ndarray:
        """Those that the network sees. Training keeps its ungradable images, and only `ok` ones are scored."""
        kept = {"ok", "ungradable", *["refused"] * self.takes_all} if split == "train" else {"ok"}
        return np.array([place for place in self.rows(split) if self.verdicts[place].status in kept], int)

    def statuses(self) -> dict[str, dict[str, int]]:
        """How many images of each split have each status."""
        return {name: dict(Counter(self.verdicts[place].status for place in self.rows(name))) for name in SHARES}

    def left_out(self) -> list[str]:
        """A sentence for each reason for which training or validation refuses images."""
        rows: dict[tuple[str, str], list[int]] = {}
        for name in ("val",) if self.takes_all else ("train", "val"):
            for place in (place for place in self.rows(name) if self.verdicts[place].status == "refused"):
                rows.setdefault((name, self.verdicts[place].reason), []).append(self.manifest.rows[place])
        return [
            f"Left out of the {name} split, since {reason}: {len(own):,} (manifest rows {listing(own, most=5)})."
            for (name, reason), own in rows.items()
        ]

    def counts(self) -> list[int]:
        """Each group's number of training images."""
        groups = self.manifest.groups
        return np.bincount(groups.codes[self.places("train")] + 1, minlength=len(groups.names) + 1)[1:].tolist()

    def items(self, split: str) -> list[dict[str, Any]]:
        """The split as a MONAI data list."""
        manifest = self.manifest
        return [
            self._items[place]
            | {
                "label": np.array([manifest.labels[place]], np.float32),
                "group": int(manifest.groups.codes[place]),
                "index": index,
            }
            for index, place in enumerate(self.places(split))
        ]
