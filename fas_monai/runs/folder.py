"""The files of one training run."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
        self.checkpoint = path / "checkpoint.pt"
        self.rows = path / "checkpoint_rows.pt"
        self.seen = path / "seen_images.txt"
        self.split = path / "split.csv"
        self.predictions = path / "predictions.csv"
        self.validation = path / "val_predictions.csv"
        self.validation_features = path / "val_features.npy"
        self.history = path / "history.csv"
        self.curves = path / "curves.svg"
        self.tensorboard = path / "tensorboard"
        self.cache = path / "cache" / "prepared_images"
        self.phantoms = path / "phantoms"
        self._written = WrittenFiles(path, "run")
        self._written_phantoms = WrittenFiles(self.phantoms, "phantoms")

    def fold(self, number: int) -> "RunFolder":
        return RunFolder(self.path / "folds" / str(number))

    def outputs(self) -> list[Path]:
        """What a run leaves, and so all that an overwrite may remove."""
        files = [self.model, self.checkpoint, self.split, self.predictions, self.validation, self.history, self.curves]
        files += [self.backbone, self.features, self.validation_features, self.rows, self.seen]
        return [*files, self.tensorboard, *(self.path / name for name in AUDIT_FILES), self.record]

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _files_of(self, record: RunRecord) -> list[str]:
        """The names of the files that this run writes, other than its record and its report."""
        if record.has_folds:
            return [self._name(self.predictions)]
        optional = {self.backbone: "frozen", self.features: "save_features"}
        unwritten = {self.record, *(path for path, flag in optional.items() if not record.settings.get(flag))}
        return [
            name for path in self.outputs() if path not in unwritten and (name := self._name(path)) not in AUDIT_FILES
        ]

    def _written_outputs(self) -> list[Path]:
        """The outputs that are there as the folder's run wrote them. Its record is the last."""
        if self.read_record() is None:
            return []
        report = WrittenFiles(self.path, "report")
        names = [self._name(path) for path in self.outputs() if path != self.record]
        written = [name for name in names if name in (report if name in AUDIT_FILES else self._written)]
        return [*(self.path / name for name in written), self.record]

    def check_free(self, *inputs: Path | None, phantoms: bool) -> None:
        """Refuse a folder in which a run would replace an input, or a file that no run wrote."""
        outputs, written = self.outputs(), self._written_outputs()
        for path in filter(None, inputs):
            if path in outputs or (phantoms and path.parent == self.phantoms):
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

    def clear(self) -> None:
        if (record := self.read_record()) and record.has_folds:
            for number in range(1, record.settings["folds"] + 1):
                self.fold(number).clear()
        for path in self._written_outputs():
            for file in self.tensorboard.glob("events.out.tfevents*") if path == self.tensorboard else [path]:
                file.unlink(missing_ok=True)
            if path == self.tensorboard and path.is_dir() and not any(path.iterdir()):
                path.rmdir()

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
        self.checkpoint.unlink(missing_ok=True)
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
                for folder in (self.model.parent, self.tensorboard, self.phantoms):
                    remove_partial(folder)
            idist.barrier()
            yield
