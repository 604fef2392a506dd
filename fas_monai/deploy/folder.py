"""A deployment's folder, which `deploy` and `serve` both write through."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from filelock import FileLock

from fas_monai.core.errors import InputError
from fas_monai.core.files import remove_partial, sync_folder
from fas_monai.core.private import replacing_privately
from fas_monai.deploy.answering import answer_visit
from fas_monai.deploy.entry import enter
from fas_monai.deploy.instances import Instance
from fas_monai.deploy.ledger import LEDGER, Ledger, transaction
from fas_monai.deploy.migration import import_images, import_tables, is_current
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.record import RECORD, read_record, write_record
from fas_monai.deploy.results import Row, add_result, rows_of
from fas_monai.deploy.schema import REPORT_FOLDERS, DeployedModel, LedgerImage
from fas_monai.deploy.tables import REFERRALS, RESULTS, write_table

_VISITS_AT_ONCE = 16


def _incompatibility(old: DeployedModel, new: DeployedModel) -> str:
    """Why the new model cannot replace the old one's results, or an empty string if it can."""
    if old.has_referral != new.has_referral:
        return "gives referrals" if old.has_referral else "gives no referrals"
    if old.image_kind not in (None, new.image_kind):
        return "takes another kind of image"
    if old.finding and new.finding and len({old.finding["code"], new.finding["code"]} - {None, ""}) > 1:
        return f"detects {old.finding['name']}"
    return ""


class Deployment:
    """Takes scored images, answers their visits and writes the tables. Several processes may share one folder.

    `superseded` counts the reports that this object has replaced or withdrawn, and `previous` is the folder's last
    model, if that was another.
    """

    def __init__(self, folder: Path, model: ExportedModel) -> None:
        if folder.is_file():
            raise InputError(f"--out {folder} is a file, not a folder.")
        self.folder, self.model, self.superseded = folder, model, 0
        self.results, self.referrals, self.ledger = folder / RESULTS, folder / REFERRALS, folder / LEDGER
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = FileLock(folder / ".lock")
        with self._lock:
            for name in REPORT_FOLDERS.values():
                remove_partial(folder / name)
            record = read_record(folder)
            if not is_current(folder):
                self._create_ledger(record)
            with self._changing() as ledger:
                self.previous = self._register_model(ledger)

    def _create_ledger(self, record: dict) -> None:
        """Create the ledger. A folder of an earlier format is imported, and stays unchanged until that is done."""
        if not record and self.ledger.exists():
            raise InputError(f"{self.folder} has lost its {RECORD}. Restore the folder from a backup, or use another.")
        for path in (self.results, self.referrals):
            if not record and path.exists():
                raise InputError(f"{path} is in the way: move it, or pass another --out.")
        with replacing_privately(self.ledger) as scratch, transaction(scratch) as ledger:
            ledger.create()
            if record:
                import_images(self.folder, record, ledger)
                import_tables(self.folder, record, ledger)
        sync_folder(self.folder)

    def _register_model(self, ledger: Ledger) -> DeployedModel | None:
        new, models = self.model.description, ledger.models()
        for old in models.values():
            if (purpose := _incompatibility(old, new)) and ledger.has_images():
                raise InputError(f"{self.folder} holds results of a model that {purpose}: pass another --out.")
        if new.key in models and not new.reference:
            new = new._replace(reference=models[new.key].reference)
        write_record(self.folder, new)
        ledger.add_model(new, is_only=not ledger.has_images())
        return next((old for old in list(models.values())[-1:] if old.key != new.key), None)

    def _file_reports(self) -> None:
        """Bring the reports' files into line with the ledger."""
        with transaction(self.ledger) as ledger:
            folders = set()
            for report, content in ledger.unfiled():
                path, current = self.folder / report.file, self.folder / report._replace(is_superseded=False).file
                if content:
                    with replacing_privately(current, self.ledger) as scratch:
                        scratch.write_bytes(content)
                    folders |= {self.folder, current.parent}
                if path != current and current.exists():
                    path.parent.mkdir(exist_ok=True)
                    folders |= {self.folder, current.parent, current.replace(path).parent}
                    self.superseded += 1
            for folder in folders:
                sync_folder(folder)
            ledger.mark_filed()

    @contextmanager
    def _changing(self) -> Iterator[Ledger]:
        with self._lock:
            with transaction(self.ledger) as ledger:
                yield ledger
            self._file_reports()

    def add(self, instances: Sequence[Instance]) -> list[Row]:
        """Write the images' reports. Once this returns, their results are safe."""
        rows = []
        with self._changing() as ledger:
            for instance in instances:
                if instance.is_of_visit:
                    enter(ledger, instance, self.model, self.folder)
                for row in rows_of(instance, self.model):
                    add_result(ledger, row, is_new=instance.ledger_note is not None)
                    rows.append(row)
        return rows

    def answer_visits(
        self, quiet: float = 0, is_complete: Callable[[Sequence[LedgerImage]], bool] = lambda images: True
    ) -> Iterator[str]:
        """Answer each open visit that has not changed for so many seconds. Yields the referrals that are new."""
        while True:
            with self._changing() as ledger:
                ready = (visit for visit in ledger.open_visits(quiet) if is_complete(ledger.images_of(visit.key)))
                due = list(islice(ready, _VISITS_AT_ONCE))
                models = ledger.models() if due else {}
                referrals = [answer_visit(ledger, visit, models, self.folder) for visit in due]
            yield from filter(None, referrals)
            if len(due) < _VISITS_AT_ONCE:
                return

    def write_tables(self) -> None:
        """One that cannot be written does not hold up the other."""
        faults = []
        for path in (self.referrals, self.results):
            try:
                with self._lock, transaction(self.ledger) as ledger:
                    write_table(ledger, path)
            except OSError as error:
                faults.append(error)
        if faults:
            raise faults[0]
