"""A deployment's folder, which `deploy` and `serve` both write through."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from filelock import FileLock

from fas_monai.deploy.entry import enter
from fas_monai.deploy.instances import Instance
from fas_monai.deploy.ledger import LEDGER, REFERRALS, Ledger, Visit, create, transaction
from fas_monai.deploy.migration import from_format_1
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.record import FORMAT_VERSION, RECORD, read_record
from fas_monai.deploy.referrals import answer_for, cells_of, write_referrals
from fas_monai.deploy.report import visit_report, visit_report_of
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

    def add(self, instances: Sequence[Instance]) -> list[Row]:
        """Write the images' reports. Once this returns, their results are safe, and the images are not needed."""
        rows = []
        with self._changing() as ledger:
            for instance in instances:
                if instance.is_of_visit:
                    self.superseded += enter(ledger, instance, self.model, self.folder)
                rows += rows_of(instance, self.model)
            ledger.add_rows(rows)
        return rows

    def _answer(self, ledger: Ledger, visit: Visit) -> str | None:
        answer = answer_for(ledger.images_of(visit.key), self.model.threshold)
        notes = [*filter(None, [visit.notes]), *answer.notes, *self.model.notes]
        results = [(image.uid, image.eye, image.report) for image in answer.images]
        basis = digest((results, answer.header, answer.referral, notes))
        if is_new := basis != visit.basis:
            for earlier in ledger.reports([visit.report]):
                ledger.supersede(earlier)
                self.superseded += 1
            predecessor = visit.report or visit.predecessor
            visit = visit._replace(number=visit.number + 1, basis=basis, report="", predecessor=predecessor)
        if not answer.images:
            notes.insert(0, "It has no image left, and its report is withdrawn.")
        elif not ledger.has_file(visit.report, self.folder):
            attempt, report = Instance(""), visit_report_of(visit, self.model)
            with attempt.refusing("No report can be made from its header"):
                content = visit_report(visit, answer, self.model, ledger.reports([visit.predecessor]))
            if attempt.refusal:
                notes.insert(0, f"{attempt.refusal}.")
            else:
                ledger.add_report(report, content)
                visit = visit._replace(report=report.uid)
        ledger.answer(visit, cells_of(visit.key, answer, notes))
        return answer.referral if is_new else None

    def answer_visits(
        self, before: float = math.inf, is_complete: Callable[[str], bool] = lambda study: True
    ) -> Iterator[str]:
        """Answer each visit whose last image came before this time. Yields the referrals that are new."""
        while self.model.task.has_referral:
            with self._changing() as ledger:
                due = list(
                    islice((own for own in ledger.open_visits(before) if is_complete(own.key.study)), _VISITS_AT_ONCE)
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
