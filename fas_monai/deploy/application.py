"""The MONAI Deploy application."""

from pathlib import Path

from fas_monai.core.errors import InputError
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.operators import ClassifierOperator, OphthalmicReaderOperator, ReportWriterOperator
from fas_monai.deploy.sdk import Application


class ScreeningApplication(Application):
    """Scores every DICOM file under `source`, writes the reports into `out`, and adds to its `results.csv`."""

    def __init__(self, model: ExportedModel, source: str | Path, out: str | Path) -> None:
        super().__init__(["fas-monai"])  # Holoscan would otherwise act on this process's own arguments.
        self.model, self.source, self.out = model, Path(source).resolve(), Path(out).resolve()
        if self.out.is_relative_to(self.source):
            raise InputError(f"--out {self.out} is inside --input, which is never changed: pass another --out.")

    def compose(self) -> None:
        reader = OphthalmicReaderOperator(self, folder=self.source, model=self.model, name="reader")
        classifier = ClassifierOperator(self, model=self.model, name="classifier")
        self.writer = ReportWriterOperator(
            self, folder=self.out, model=self.model, file_count=reader.file_count, name="writer"
        )
        self.add_flow(reader, classifier)
        self.add_flow(classifier, self.writer)
