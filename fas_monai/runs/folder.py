"""The files of one training run."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from pathlib import Path

import ignite.distributed as idist

from fas_monai.core import processes
from fas_monai.core.errors import InputError
from fas_monai.core.files import locked, remove_partial
from fas_monai.core.report_files import AUDIT_FILES
from fas_monai.core.written import WrittenFiles
from fas_monai.runs.record import RunRecord

_PHANTOM_MANIFEST = "manifest.csv"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.model = path / "models" / "model.pt"
        self.backbone = path / "models" / "backbone.pt"
        self.features = path / "features.npy"
        self.rows = path / "checkpoint_rows.pt"
        self.seen = path / "seen_images.txt"
        self.split = path / "split.csv"
        self.contact_sheet = path / "contact_sheet.html"
        self.predictions = path / "predictions.csv"
        self.validation = path / "val_predictions.csv"
        self.validation_features = path / "val_features.npy"
        self.before = path / "before_after" / "before.csv"
        self._keep_epochs_in(path)
        self.cache = path / "cache" / "prepared_images"
        self.phantoms = path / "phantoms"
        self._written = WrittenFiles(path, "run")
        self._written_phantoms = WrittenFiles(self.phantoms, "phantoms")

    def _keep_epochs_in(self, folder: Path) -> None:
        self.checkpoint = folder / "checkpoint.pt"
        self.history = folder / "history.csv"
        self.curves = folder / "curves.svg"
        self.tensorboard = folder / "tensorboard"

    def fold(self, number: int) -> "RunFolder":
        return RunFolder(self.path / "folds" / str(number))

    def member(self, number: int) -> "RunFolder":
        """This run's folder for one member of its ensemble, which has only its epochs' files to itself."""
        member = copy(self)
        member._keep_epochs_in(self.path / "members" / str(number))
        return member

    def _of_networks(self, members: int | None) -> list["RunFolder"]:
        """The folder for each network that a run trains."""
        return [self.member(number) for number in range(1, members + 1)] if members else [self]

    def _folds(self) -> list["RunFolder"]:
        record = self.read_record()
        return [self.fold(n) for n in range(1, record.settings["folds"] + 1)] if record and record.has_folds else []

    def outputs(self, members: int | None = None) -> list[Path]:
        """What a training run leaves, which is an ensemble's if it has `members`."""
        files = [self.model]
        for network in self._of_networks(members):
            files += [network.checkpoint, network.history, network.curves, network.tensorboard]
        files += [self.split, self.contact_sheet, self.predictions, self.validation]
        files += [self.backbone, self.features, self.validation_features, self.rows, self.seen]
        return [*files, *(self.path / name for name in AUDIT_FILES), self.record]

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _files_of(self, record: RunRecord) -> list[str]:
        """The names of the files that this run writes, other than its record and its report."""
        if record.has_folds:
            return [self._name(path) for path in (self.predictions, *[self.contact_sheet] * record.has_contact_sheet)]
        optional = {self.backbone: "frozen", self.features: "save_features"}
        unwritten = {self.record, *(path for path, flag in optional.items() if not record.settings.get(flag))}
        unwritten |= set() if record.has_contact_sheet else {self.contact_sheet}
        files = [*self.outputs(record.settings.get("members")), *[self.before] * bool(record.adaptation)]
        return [name for path in files if path not in unwritten and (name := self._name(path)) not in AUDIT_FILES]

    def _written_outputs(self) -> list[Path]:
        """The outputs that are there as the folder's run and its folds wrote them. Its record is the last."""
        if (record := self.read_record()) is None:
            return []
        report, comparison = WrittenFiles(self.path, "report"), WrittenFiles(self.before.parent, "report")
        files = [path for fold in self._folds() for path in fold._written_outputs()]
        if record.adaptation:
            files += [path for path in self.before.parent.glob("*") if path.name in comparison]
        own = [*self.outputs(record.settings.get("members")), *[self.before] * bool(record.adaptation)]
        names = [self._name(path) for path in own if path != self.record]
        files += [self.path / name for name in names if name in (report if name in AUDIT_FILES else self._written)]
        return [*files, self.record]

    def check_free(self, *inputs: Path | None, phantoms: bool, members: int | None = None) -> None:
        """Refuse a folder in which a run would replace an input, or a file that no run wrote."""
        outputs, written = self.outputs(members), self._written_outputs()
        for path in filter(None, inputs):
            if path in (*outputs, *written) or (phantoms and path.parent == self.phantoms):
                raise InputError(f"The run would replace its own input, {path}: move or copy it.")
        foreign = [path for path in outputs if path.exists() and path not in written]
        if phantoms:
            foreign += [self.phantoms / name for name in self._written_phantoms.foreign([_PHANTOM_MANIFEST])]
        if foreign:
            raise InputError(
                f"{foreign[0]} is in the way, and no run wrote it as it is. Move it, or pass another --output_dir."
            )

    @contextmanager
    def writing_phantoms(self) -> Iterator[None]:
        self._written_phantoms.reserve([_PHANTOM_MANIFEST])
        yield
        self._written_phantoms.seal([_PHANTOM_MANIFEST])

    def _clear_phantoms(self, inputs: Sequence[Path]) -> None:
        if _PHANTOM_MANIFEST not in self._written_phantoms:
            return
        if not any(path.resolve().is_relative_to(self.phantoms.resolve()) for path in inputs):
            for path in (*self.phantoms.glob("synthetic_[0-9][0-9][0-9][0-9].npy"), self.phantoms / _PHANTOM_MANIFEST):
                path.unlink()

    def clear(self, inputs: Sequence[Path] = ()) -> None:
        """Remove what the folder's run wrote, but for phantoms among which are some of the new run's `inputs`."""
        if (record := self.read_record()) is None:
            return
        folds, networks = self._folds(), self._of_networks(record.settings.get("members"))
        for fold in folds:
            fold.clear(inputs)
        self._clear_phantoms(inputs)
        for path in self._written_outputs():
            for file in path.glob("events.out.tfevents*") if path.is_dir() else [path]:
                file.unlink(missing_ok=True)
        emptied = [network.tensorboard for network in networks] + [fold.path for fold in folds]
        for folder in (*emptied, self.before.parent, self.phantoms, self.model.parent):
            self._remove_if_empty(folder)

    def _remove_if_empty(self, folder: Path) -> None:
        """And so those above it. A lock and the records of files that are gone do not count."""
        while folder != self.path and not folder.is_symlink():
            if folder.is_dir():
                if not all(path.name == ".lock" or path.match(".fas_monai.*.json") for path in folder.iterdir()):
                    return
                shutil.rmtree(folder)
            folder = folder.parent

    def begin(self, record: RunRecord) -> None:
        """Write the record of a run that starts or continues, and reserve the names of its files."""
        record.write(self.record)
        self._written.reserve(self._files_of(record))

    def seal(self, record: RunRecord) -> None:
        """From now on, a file of the run that changes is the user's."""
        self._written.seal(self._files_of(record))

    def finish(self, record: RunRecord) -> None:
        """Mark the run as finished, and remove what only an unfinished one needs."""
        shutil.rmtree(self.cache, ignore_errors=True)
        if self.cache.parent.is_dir() and not any(self.cache.parent.iterdir()):
            self.cache.parent.rmdir()
        record.finished = True
        record.write(self.record)
        for network in self._of_networks(record.settings.get("members")):
            network.checkpoint.unlink(missing_ok=True)
        self.rows.unlink(missing_ok=True)
        self.seal(record)

    def read_record(self) -> RunRecord | None:
        return RunRecord.read(self.record)

    @property
    def finished(self) -> bool:
        return bool((record := self.read_record()) and record.finished)

    @property
    def has_folds(self) -> bool:
        return bool((record := self.read_record()) and record.has_folds)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Of several processes, the one that writes holds the lock for all."""
        if self.path.is_file():
            raise InputError(f"--output_dir {self.path} is a file, not a folder.")
        refusal = f"Another run is training in {self.path}. Wait, or pass another --output_dir."
        with locked(self.path, refusal) if processes.leads() else nullcontext():
            if processes.leads():
                for folder in (self.model.parent, self.tensorboard, self.phantoms, *self.path.glob("members/*")):
                    remove_partial(folder)
            idist.barrier()
            yield
