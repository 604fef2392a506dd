"""MONAI Deploy operators. They pass on lists of `Instance`, a few files at a time."""

import io
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fas_monai.data.dicom import read_header
from fas_monai.deploy.instances import Instance, Reader
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.report import make_report, report_uid, sources_of
from fas_monai.deploy.results import Row, add_results, earlier_images, rows_of
from fas_monai.deploy.sdk import CountCondition, Operator
from fas_monai.errors import InputError
from fas_monai.files import replacing

FORMAT_VERSION = 1
SUPERSEDED = "superseded"


class OphthalmicReaderOperator(Operator):
    """Emits every image under `folder`, each prepared for the model, ungradable or refused."""

    def __init__(self, fragment: Any, *args: Any, folder: str | Path, model: ExportedModel, **kwargs: Any) -> None:
        self.reader, self._done = Reader(Path(folder), model), 0
        self.file_count, self._batch_size = len(self.reader.paths), 8 if model.spatial_dims == 2 else 2
        batches = CountCondition(fragment, math.ceil(len(self.reader.images) / self._batch_size))
        super().__init__(fragment, batches, *args, **kwargs)

    def setup(self, spec: Any) -> None:
        spec.output("instances")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        images = self.reader.images[self._done : self._done + self._batch_size]
        self._done += len(images)
        op_output.emit([self.reader.read(paths) for paths in images], "instances")


class ClassifierOperator(Operator):
    """Gives each instance that has an image its `probability`."""

    def __init__(self, fragment: Any, *args: Any, model: ExportedModel, **kwargs: Any) -> None:
        self.model = model
        super().__init__(fragment, *args, **kwargs)

    def setup(self, spec: Any) -> None:
        spec.input("instances")
        spec.output("scored")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        instances = op_input.receive("instances")
        if ready := [instance for instance in instances if instance.image is not None]:
            for instance, value in zip(ready, self.model.probabilities([i.image for i in ready]), strict=True):
                instance.image = None
                if np.isnan(value):
                    instance.refusal = "its score is not finite"
                else:
                    instance.probability = float(value)
        op_output.emit(instances, "scored")


class ReportWriterOperator(Operator):
    """Writes each image's report into `folder`, and adds to `results.csv` once it has `file_count` rows."""

    def __init__(
        self, fragment: Any, *args: Any, folder: str | Path, model: ExportedModel, file_count: int, **kwargs: Any
    ) -> None:
        self.folder, self.model, self.file_count = Path(folder), model, file_count
        self.rows: list[Row] = []
        self._claim_folder()
        self.superseded, self._scored_before = 0, earlier_images(self.folder / "results.csv")
        self._reports_of: dict[tuple[str, str], set[Path]] | None = None
        super().__init__(fragment, *args, **kwargs)

    def _claim_folder(self) -> None:
        """Reports of two models or thresholds in one folder would contradict each other and `results.csv`."""
        model, path = self.model, self.folder / "deploy.json"
        own = {"format_version": FORMAT_VERSION, "name": model.name, "version": model.version}
        text = json.dumps(own | {"threshold": model.threshold}, indent=2).encode() + b"\n"
        if path.exists():
            if path.read_bytes() != text:
                raise InputError(f"{self.folder} holds results of another model or threshold: pass another --out.")
        elif (self.folder / "results.csv").exists():
            raise InputError(f"{self.folder / 'results.csv'} is in the way: pass another --out.")
        with replacing(path) as scratch:
            scratch.write_bytes(text)

    def setup(self, spec: Any) -> None:
        spec.input("scored")

    def _earlier_reports(self, instance: Instance) -> list[Path]:
        """Those of this image, or of a file of this volume, that hold another result than today's."""
        has_report = instance.probability is not None or instance.verdict.status == "ungradable"
        own = self.folder / f"{report_uid(instance, self.model)}.dcm" if has_report else None
        files = {instance.sop_instance_uid, *(str(h.get("SOPInstanceUID", "")) for h in instance.others.values())}
        # A file that is refused for now, as when it arrives damaged, does not withdraw its image's result.
        if not (instance.identity and files & self._scored_before):
            return []
        if own and own.exists() and not instance.variant and not instance.others:
            return []
        if self._reports_of is None:
            self._reports_of = defaultdict(set)
            for path in self.folder.glob("2.25.*.dcm"):
                for source in sources_of(path):
                    self._reports_of[source].add(path)
        found = {
            path
            for uid in files
            for path in self._reports_of[uid, str(instance.header and instance.header.get("PatientID", ""))]
        }
        return sorted(path for path in found if path != own and path.exists())

    def _write_report(self, instance: Instance, earlier: list[Path]) -> None:
        path, content = self.folder / f"{report_uid(instance, self.model)}.dcm", io.BytesIO()
        if path.exists():
            return
        with instance.refusing("no report can be made from its header"):
            make_report(instance, self.model, list(map(read_header, earlier))).save_as(
                content, enforce_file_format=True
            )
        if not instance.refusal:
            with replacing(path) as scratch:
                scratch.write_bytes(content.getvalue())

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        for instance in op_input.receive("scored"):
            earlier = self._earlier_reports(instance)
            if instance.probability is not None or instance.verdict.status == "ungradable":
                self._write_report(instance, earlier)
            for path in earlier:
                (self.folder / SUPERSEDED).mkdir(exist_ok=True)
                path.replace(self.folder / SUPERSEDED / path.name)
                instance.notes.append(f"This replaces the report {path.stem}.")
                self.superseded += 1
            self.rows += rows_of(instance, self.model)
        if len(self.rows) == self.file_count:
            add_results(self.rows, self.folder / "results.csv")
