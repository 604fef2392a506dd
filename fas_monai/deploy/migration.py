"""A folder of format 1 has no ledger. Its reports hold all that one needs, except devices and features."""

import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from pydicom import Dataset, dcmread

from fas_monai.deploy.documents import EYES, PROBABILITY
from fas_monai.deploy.ledger import Image, Ledger, Report
from fas_monai.deploy.origin import Origin, visit_header
from fas_monai.deploy.results import RESULTS, read_results
from fas_monai.errors import InputError
from fas_monai.tables.writing import write_csv


def _images_in(report: Dataset) -> list[Image]:
    items = [item for element in report.iterall() if element.keyword == "ContentSequence" for item in element.value]
    values = {item.ConceptCodeSequence[0].CodeValue for item in items if item.ValueType == "CODE"}
    eye = next((side for side, code in EYES.items() if code.value in values), "unknown")
    numbers = {
        item.ConceptNameCodeSequence[0].CodeValue: item.MeasuredValueSequence[0].FloatingPointValue
        for item in items
        if item.ValueType == "NUM"
    }
    probability, origin, own = numbers.get(PROBABILITY.value), Origin.of(report), str(report.SOPInstanceUID)
    return [
        Image(
            uid=image.ReferencedSOPInstanceUID,
            sop_class=image.ReferencedSOPClassUID,
            series=series.SeriesInstanceUID,
            scan=own,
            eye=eye,
            status="ungradable" if probability is None else "ok",
            probability=probability,
            report=own,
            basis=own,
            header=json.dumps(visit_header(report)),
            **origin._replace(date=origin.date if report.StudyDate else "", device="")._asdict(),
        )
        for series in report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
        for image in series.ReferencedSOPSequence
    ]


def stored_reports(folder: Path) -> Iterator[tuple[Dataset, list[Image]]]:
    for path in sorted(folder.glob("2.25.*.dcm")):
        try:
            images = _images_in(report := dcmread(path))
        except Exception as error:  # A damaged file raises one of many types.
            raise InputError(f"{path} is not a whole report ({error}). Move it out of the folder.") from error
        if path.stem == report.SOPInstanceUID:  # A user's copy of a report is not another.
            yield report, images


def from_format_1(folder: Path, ledger: Ledger) -> None:
    """Enter the folder's reports, and give the rows of `results.csv` their patient, study and date."""
    rows, _ = read_results(folder / RESULTS)
    known: dict[str, set[tuple[str, str, str]]] = {}
    for report, images in stored_reports(folder):
        ledger.add_report(Report(report.SOPInstanceUID, report.StudyInstanceUID, report.SeriesInstanceUID), None)
        for image in images:
            ledger.add_image(image)
            known.setdefault(image.uid, set()).add((image.patient, image.study, image.date))
    for row in rows:
        if len(visits := known.get(row["sop_instance_uid"], set())) == 1 and row["status"] != "refused":
            row |= zip(("patient_id", "study_uid", "date"), *visits, strict=True)
    if rows:
        write_csv(pd.DataFrame(rows, dtype=object), folder / RESULTS)
