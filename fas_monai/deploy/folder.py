"""A deployment's folder, which `deploy` and `serve` both write through."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from filelock import FileLock

from fas_monai.deploy.instances import Instance
from fas_monai.deploy.ledger import LEDGER, REFERRALS, Image, Ledger, Report, Visit, create, transaction
from fas_monai.deploy.migration import from_format_1
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.origin import visit_header
from fas_monai.deploy.record import FORMAT_VERSION, RECORD, read_record
from fas_monai.deploy.referrals import answer_for, cells_of, write_referrals
from fas_monai.deploy.report import image_report, image_report_uid, visit_report, visit_report_of
from fas_monai.deploy.results import RESULTS, Row, add_results, read_results, rows_of
from fas_monai.errors import InputError
from fas_monai.files import digest, json_text, remove_partial, replacing, sync_folder, write_text

_VISITS_AT_ONCE = 16


class Deployment:
    """Takes scored images, answers their visits and writes the tables. Several processes may share one folder.

    `superseded` counts the reports that this object has withdrawn.
    """

    def __init__(self, folder: Path, model: ExportedModel) -> None:
        if folder.is_file():
            raise InputError(f"--out {folder} is a file, not a folder.")
        self.folder, self.model, self.superseded = folder, model, 0
        self.results, self.referrals = folder / RESULTS, folder / f"{REFERRALS}.csv"
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / ".lock")
        with self._lock:
            self._claim()
            remove_partial(folder)
            remove_partial(folder / REFERRALS)
            read_results(self.results)  # A table that cannot be read is better found before the work than after it.
            self._file_reports()

    def _claim(self) -> None:
        """Reports of two models or thresholds in one folder would contradict each other and the tables."""
        own = {"name": self.model.name, "version": self.model.version, "threshold": self.model.threshold}
        record, ledger = read_record(self.folder), self.folder / LEDGER
        if record and any(record[key] != value for key, value in own.items()):
            raise InputError(f"{self.folder} holds results of another model or threshold: pass another --out.")
        if not ledger.exists():
            for path in [self.referrals, *[self.results] * (not record)]:
                if path.exists():
                    raise InputError(f"{path} is in the way: move it, or pass another --out.")
            with replacing(ledger) as scratch:
                create(scratch)
                with transaction(scratch) as new:
                    if record:
                        from_format_1(self.folder, new)
        elif not record and self.results.exists():
            raise InputError(f"{self.folder} has lost its {RECORD}. Restore the folder from a backup, or use another.")
        # The monitor needs no model, so what it must know of one is here.
        own |= {"synthetic": bool(self.model.notes), "reference": self.model.reference or record.get("reference")}
        own |= {"has_referral": self.model.task.has_referral, "score": self.model.task.views[0].name}
        if record != (own := {"format_version": FORMAT_VERSION} | own):
            write_text(self.folder / RECORD, json_text(own))

    def _file_reports(self) -> None:
        """Bring the reports' files into line with the ledger."""
        with transaction(self.folder / LEDGER) as ledger:
            folders = set()
            for report, content in ledger.unfiled():
                path, current = report.path(self.folder), report._replace(is_superseded=False).path(self.folder)
                if content:
                    with replacing(current) as scratch:
                        scratch.write_bytes(content)
                if current.exists():
                    path.parent.mkdir(exist_ok=True)
                    folders |= {self.folder, current.parent, current.replace(path).parent}
            for folder in folders:
                sync_folder(folder)
            ledger.mark_filed()

    @contextmanager
    def _changing(self) -> Iterator[Ledger]:
        with self._lock:
            with transaction(self.folder / LEDGER) as ledger:
                yield ledger
            self._file_reports()

    def _has_file(self, ledger: Ledger, uid: str) -> bool:
        return any(not own.is_superseded and own.path(self.folder).exists() for own in ledger.reports([uid]))

    def _supersede(self, ledger: Ledger, reports: Sequence[Report]) -> None:
        for report in reports:
            ledger.supersede(report)
        self.superseded += len(reports)

    def _report_on(self, ledger: Ledger, instance: Instance, earlier: Sequence[Image]) -> str:
        """Enter the image's report in place of those that hold another result. Returns its UID, if it has one."""
        uid = image_report_uid(instance, self.model) if instance.has_result else ""
        replaced = ledger.reports(image.report for image in earlier if image.report != uid)
        if uid and not self._has_file(ledger, uid):
            with instance.refusing("no report can be made from its header"):
                made = image_report(instance, self.model, replaced)
            if instance.has_result:
                ledger.add_report(*made)
        self._supersede(ledger, replaced)
        instance.notes += [f"This replaces the report {report.uid}." for report in replaced]
        return uid * instance.has_result

    def _enter(self, ledger: Ledger, instance: Instance) -> None:
        assert instance.header
        patient, study, *_ = instance.origin
        namesakes = [image for own in instance.headers for image in ledger.images_named(str(own.SOPInstanceUID))]
        earlier = [image for image in namesakes if image.patient == patient]
        scans = {image.scan for image in earlier if image.report}
        whole = {image.uid for image in ledger.images_of(patient, study) if image.scan in scans}
        if whole > {own.SOPInstanceUID for own in instance.headers}:
            instance.refuse("it is a part of a volume that has its result")
            return
        if earlier and not instance.identity:
            return  # A file that is refused for now, as when it arrives damaged, does not withdraw its image's result.
        if len(earlier) < len(namesakes):
            instance.notes.append("An earlier image of another patient has the same SOP Instance UID: check both.")
        report = self._report_on(ledger, instance, earlier)
        for image in earlier:
            ledger.remove_scan(image)
        probability = instance.probability
        if instance.logits is not None and not self.model.task.has_referral:
            probability = self.model.first_probability(instance.logits)  # For the monitor.
        for own in instance.headers:
            image = Image(
                uid=str(own.SOPInstanceUID),
                sop_class=str(own.SOPClassUID),
                series=str(own.SeriesInstanceUID),
                scan=report or instance.sop_instance_uid,
                eye=instance.eye,
                status=instance.verdict.status,
                probability=probability,
                report=report,
                features=instance.features,
                **instance.origin._asdict(),
            )
            ledger.add_image(image, visit_header(instance.header))

    def add(self, instances: Sequence[Instance]) -> list[Row]:
        """Write the images' reports. Once this returns, their results are safe, and the images are not needed."""
        rows = []
        with self._changing() as ledger:
            for instance in instances:
                if instance.is_of_visit:
                    self._enter(ledger, instance)
                rows += rows_of(instance, self.model)
            ledger.add_rows(rows)
        return rows

    def _answer(self, ledger: Ledger, visit: Visit) -> str | None:
        answer = answer_for(ledger.images_of(visit.patient, visit.study), self.model.threshold)
        basis = digest([(image.uid, image.eye, image.report) for image in answer.images])
        notes, is_new = [*answer.notes, *self.model.notes], basis != visit.basis
        if is_new:
            self._supersede(ledger, [own for own in ledger.reports([visit.report]) if not own.is_superseded])
            predecessor = visit.report or visit.predecessor
            visit = visit._replace(number=visit.number + 1, basis=basis, report="", predecessor=predecessor)
        if not answer.images:
            notes.insert(0, "Its images have come again as those of another study, and its report is withdrawn.")
        elif not self._has_file(ledger, visit.report):
            attempt, report = Instance(""), visit_report_of(visit, self.model)
            with attempt.refusing("No report can be made from its header"):
                content = visit_report(visit, answer, self.model, ledger.reports([visit.predecessor]))
            if attempt.refusal:
                notes.insert(0, f"{attempt.refusal}.")
            else:
                ledger.add_report(report, content)
                visit = visit._replace(report=report.uid)
        ledger.answer(visit, cells_of(visit.patient, visit.study, answer, notes))
        return answer.referral if is_new else None

    def answer_visits(
        self, before: float = math.inf, is_complete: Callable[[str], bool] = lambda study: True
    ) -> Iterator[str]:
        """Answer each visit whose last image came before this time. Yields the referrals that are new."""
        while self.model.task.has_referral:
            with self._changing() as ledger:
                due = list(
                    islice((own for own in ledger.open_visits(before) if is_complete(own.study)), _VISITS_AT_ONCE)
                )
                referrals = [self._answer(ledger, visit) for visit in due]
            yield from filter(None, referrals)
            if len(due) < _VISITS_AT_ONCE:
                return

    def write_tables(self) -> None:
        with self._changing() as ledger:
            add_results([Row(*cells) for cells in ledger.unwritten_rows()], self.results)
            if answers := ledger.answers():
                write_referrals(answers, self.referrals)
            sync_folder(self.folder)
            ledger.mark_rows_written()
