"""Imports deployment folders of formats 1 and 2, which kept some of their data only in the CSV files.

Format 1 has no ledger, and its reports hold all that one needs, except devices and features.
"""

import json
import re
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydicom import Dataset, dcmread

from fas_monai.core.errors import InputError
from fas_monai.deploy.codes import EYES, PROBABILITY
from fas_monai.deploy.grouping import regroup
from fas_monai.deploy.ledger import LEDGER, Ledger, connected, transaction
from fas_monai.deploy.origin import Origin, on_one_line, received_name, visit_header
from fas_monai.deploy.record import read_record
from fas_monai.deploy.results import COLUMNS, Row, add_result
from fas_monai.deploy.schema import FORMAT_VERSION, SUPERSEDED, DeployedModel, LedgerImage, Report, Visit, visit_lineage
from fas_monai.deploy.tables import REFERRALS, RESULTS
from fas_monai.runs.migrations.records import with_image_kind
from fas_monai.tables.reading import read_table
from fas_monai.tables.writing import csv_line

_RESULT_COLUMNS = COLUMNS[: COLUMNS.index("model")]
_REFERRAL_COLUMNS = ("patient_id", "study_uid", "date", "left", "right", "referral", "note", "known_by", "visit_key")
_OUTPUT = re.compile(r"(probability|decision)_.+|predicted_(grade|class)")


def is_current(folder: Path) -> bool:
    """Whether the folder has today's format. The ledger decides, since a kill may have left `deploy.json` behind."""
    if not (folder / LEDGER).exists():
        return False
    with connected(folder / LEDGER, writes=False) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer fas_monai. Upgrade this one.")
    return bool(version == FORMAT_VERSION)


def _model(record: Mapping[str, Any]) -> DeployedModel:
    record = with_image_kind(dict(record))
    model = DeployedModel(**{name: record[name] for name in DeployedModel._fields if name in record})
    return model._replace(threshold=float(model.threshold))


def _decided(image: LedgerImage, model: DeployedModel) -> LedgerImage:
    """The image with its decision, which formats 1 and 2 took from a single threshold."""
    decision = int(image.probability >= model.threshold) if image.probability is not None else None
    return image._replace(model=model.key, decision=decision if model.has_referral else None)


def _images_in(report: Dataset) -> list[LedgerImage]:
    items = [item for element in report.iterall() if element.keyword == "ContentSequence" for item in element.value]
    values = {item.ConceptCodeSequence[0].CodeValue for item in items if item.ValueType == "CODE"}
    eye = next((side for side, code in EYES.items() if code.value in values), "unknown")
    numbers = {
        item.ConceptNameCodeSequence[0].CodeValue: item.MeasuredValueSequence[0].FloatingPointValue
        for item in items
        if item.ValueType == "NUM"
    }
    probability, origin, uid = numbers.get(PROBABILITY.value), Origin.of(report), str(report.SOPInstanceUID)
    return [
        LedgerImage(
            uid=image.ReferencedSOPInstanceUID,
            sop_class=image.ReferencedSOPClassUID,
            series=series.SeriesInstanceUID,
            scan=uid,
            eye=eye,
            status="ungradable" if probability is None else "ok",
            probability=probability,
            report=uid,
            basis=uid,
            header=json.dumps(visit_header(report)),
            **origin._replace(date=origin.date if report.StudyDate else "", device="")._asdict(),
        )
        for series in report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
        for image in series.ReferencedSOPSequence
    ]


def _from_reports(folder: Path, model: DeployedModel, ledger: Ledger) -> None:
    for path in sorted(folder.glob("2.25.*.dcm")):
        try:
            images = _images_in(report := dcmread(path))
        except Exception as error:  # A damaged file raises one of many types.
            raise InputError(f"{path} is not a whole report ({error}). Move it out of the folder.") from error
        if (uid := path.stem) == report.SOPInstanceUID:  # A user's copy of a report is not another.
            ledger.add_report(Report(uid, images[0].study, report.SeriesInstanceUID, "image", images[0].uid, uid), None)
            for image in images:
                ledger.add_image(_decided(image, model))
            regroup(ledger, images[0])


def _last_header(folder: Path, visit: Visit, report: str) -> dict[str, str]:
    """The patient's and study's attributes for a visit that has no image left."""
    path = folder / SUPERSEDED / f"{report}.dcm"
    return (
        visit_header(dcmread(path)) if path.is_file() else {"PatientID": visit.patient, "StudyInstanceUID": visit.study}
    )


def _from_ledger(folder: Path, old: sqlite3.Connection, model: DeployedModel, ledger: Ledger) -> None:
    headers, subjects = {}, {}
    for row in old.execute("SELECT * FROM images ORDER BY rowid"):
        image = _decided(LedgerImage(*row), model)
        ledger.add_image(image := image._replace(visit=Visit.of(image.study, image.patient, image.known_by).key))
        headers[image.visit], subjects[image.report] = image.header, image.uid
    query = "SELECT study, patient, known_by, notes, number, basis, predecessor, answer, changed FROM visits"
    for *key, notes, number, basis, predecessor, answer, changed in old.execute(f"{query} ORDER BY rowid"):
        visit, cells = Visit.of(*key), dict(zip(_REFERRAL_COLUMNS, json.loads(answer or "[]"), strict=False))
        header = headers.get(visit.key) or json.dumps(_last_header(folder, visit, predecessor))
        answered = {"referral": cells.get("referral", ""), "model": model.key}
        ledger.add_visit(visit._replace(notes=notes, number=number, basis=basis, header=header, **answered))
        subjects[model.uid("visit", *key)] = visit.key
        if cells:
            ledger.put_row(REFERRALS, visit.key, cells | {"model": model.label, "threshold": model.threshold})
        if changed is not None or visit.key not in headers:  # The report of a visit without images had no successor.
            ledger.open_visit(visit.key)
    contents = dict(old.execute("SELECT * FROM contents"))
    query = "SELECT uid, study, series, is_of_visit, is_superseded, is_sent FROM reports ORDER BY rowid"
    for uid, study, series, is_of_visit, is_superseded, is_sent in old.execute(query):
        subject = subjects.get(series if is_of_visit else uid, "")
        report = Report(
            uid, study, series, "image", subject, uid, is_superseded, not (is_sent or is_superseded), is_sent
        )
        if is_of_visit:
            report = report._replace(kind="visit", lineage=visit_lineage(subject, "visit"))
        ledger.add_report(report, contents.get(uid))


def import_images(folder: Path, record: Mapping[str, Any], ledger: Ledger) -> None:
    """Fill a new ledger with all but the rows of `results.csv`. The folder is only read."""
    if record["format_version"] == FORMAT_VERSION:
        raise InputError(f"{folder / LEDGER} is damaged. Restore the folder from a backup.")
    ledger.add_model(model := _model(record))
    if not (folder / LEDGER).exists():
        return _from_reports(folder, model, ledger)
    with connected(folder / LEDGER, writes=False) as old:
        _from_ledger(folder, old, model, ledger)


def _number(cell: str) -> float | None:
    with suppress(ValueError):
        return float(cell.replace(",", "."))
    return None


def _table_rows(path: Path) -> list[Row]:
    """The rows of an old `results.csv`, without columns or rows that the user added. Empty if it cannot be read."""
    with suppress(InputError):
        table = read_table(path, _RESULT_COLUMNS)
        names = {found: name for name in _RESULT_COLUMNS if (found := table.find(name))}
        names |= {name: name for name in table.frame if _OUTPUT.fullmatch(name)}
        rows = ({name: row[found] for found, name in names.items()} for row in table.frame.to_dict("records"))
        return [row for row in rows if row.get("status") in ("ok", "ungradable", "refused")]
    return []


def _row_of(image: LedgerImage, model: DeployedModel) -> Row:
    result = {"eye": image.eye, "probability": image.probability if model.has_referral else None}
    result |= {"decision": image.decision, "status": image.status}
    origin = {"patient_id": image.patient, "study_uid": image.study, "date": image.date, "device": image.device}
    return {"file": received_name(image.uid), "sop_instance_uid": image.uid, "note": "", **result, **origin}


def _adopt(ledger: Ledger, path: Path, rows: list[Row]) -> None:
    """Record the checksum of these rows, so that a file with just them is replaced, and an edited one is set aside."""
    content = "".join(f"{csv_line(cells)}\n" for cells in (*rows[:1], *(row.values() for row in rows))).encode()
    ledger.set_table(ledger.table(path.name)._replace(size=len(content), checksum=zlib.crc32(content)))


def import_tables(folder: Path, record: Mapping[str, Any], ledger: Ledger) -> None:
    """Enter the rows of `results.csv`, those that waited to be written, and one for each image that has lost its."""
    model, rows, images = _model(record), _table_rows(folder / RESULTS), defaultdict(list)
    named = {"model": model.label, "threshold": model.threshold if model.has_referral else None}
    blank: Row = dict.fromkeys(COLUMNS, "") | named
    for image in ledger.images():
        images[image.uid].append(image)
    for row in ((blank | row) for row in rows):
        decision = _number(row["decision"])
        row |= {"probability": _number(row["probability"]), "decision": None if decision is None else int(decision)}
        known = [_row_of(image, model) for image in images.get(row["sop_instance_uid"], ())]
        if len(known) == 1 and not row["study_uid"] and row["status"] != "refused":  # Format 1 lacks these columns.
            row |= {name: known[0][name] for name in ("patient_id", "study_uid", "date")}
        ledger.put_row(RESULTS, row["sop_instance_uid"] or row["file"], row)
    if (folder / LEDGER).exists():
        with connected(folder / LEDGER, writes=False) as old:
            for (text,) in old.execute("SELECT cells FROM unwritten_rows ORDER BY rowid"):
                *cells, outputs, news = json.loads(text)
                cells = [on_one_line(cell) if isinstance(cell, str) else cell for cell in cells]
                add_result(ledger, blank | dict(zip(_RESULT_COLUMNS, cells, strict=True)) | outputs, news is not None)
            answers = old.execute("SELECT answer FROM visits WHERE answer IS NOT NULL ORDER BY rowid")
            referrals = [dict(zip(_REFERRAL_COLUMNS, json.loads(text), strict=True)) for (text,) in answers]
        _adopt(ledger, folder / REFERRALS, referrals)
    for image in (image for same_uid in images.values() for image in same_uid if image.uid):
        add_result(ledger, blank | _row_of(image, model), is_new=False)
    _adopt(ledger, folder / RESULTS, rows)


@contextmanager
def reading(folder: Path) -> Iterator[Ledger]:
    """The ledger of a folder of any format, which stays as it is."""
    if not (record := read_record(folder)) and not is_current(folder):
        raise InputError(f"{folder} is not a deployment's folder: pass the --out of fas-monai deploy or serve.")
    if is_current(folder):
        with transaction(folder / LEDGER, writes=False) as ledger:
            yield ledger
        return
    with closing(sqlite3.connect(":memory:")) as connection:
        (ledger := Ledger(connection)).create()
        import_images(folder, record, ledger)
        yield ledger
