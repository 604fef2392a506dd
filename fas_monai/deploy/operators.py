"""MONAI Deploy operators. They pass on lists of `Instance`, a few files at a time."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from fas_monai.deploy.folder import Deployment
from fas_monai.deploy.instances import BATCH_SIZES, Reader, score
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.results import Row
from fas_monai.deploy.sdk import CountCondition, Operator


class OphthalmicReaderOperator(Operator):
    """Emits every image under `folder`, each prepared for the model, ungradable or refused."""

    def __init__(self, fragment: Any, *args: Any, folder: str | Path, model: ExportedModel, **kwargs: Any) -> None:
        self.reader, self._done = Reader.of_folder(Path(folder), model), 0
        self.file_count, self._batch_size = len(self.reader.paths), BATCH_SIZES[model.kind.spatial_dims]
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
        score(instances, self.model)
        op_output.emit(instances, "scored")


class ReportWriterOperator(Operator):
    """Writes each image's report into `folder`. After `file_count` files it writes the referrals and tables."""

    def __init__(
        self, fragment: Any, *args: Any, folder: str | Path, model: ExportedModel, file_count: int, **kwargs: Any
    ) -> None:
        self.deployment, self.file_count = Deployment(Path(folder), model), file_count
        self.rows: list[Row] = []
        self.referrals: Counter[str] = Counter()
        super().__init__(fragment, *args, **kwargs)

    def setup(self, spec: Any) -> None:
        spec.input("scored")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        self.rows += self.deployment.add(op_input.receive("scored"))
        if len(self.rows) == self.file_count:
            self.referrals.update(self.deployment.answer_visits())
            self.deployment.write_tables()
