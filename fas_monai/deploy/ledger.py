"""A deployment's memory: an SQLite file with its images, visits and reports.

A result enters it in one transaction, with its report's content and its rows. The files follow from it, so a kill at
any moment neither loses nor doubles one.
"""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fas_monai.errors import InputError
from fas_monai.files import digest

LEDGER = "deploy.sqlite"
REFERRALS = "referrals"
SUPERSEDED = "superseded"

_SCHEMA = """
CREATE TABLE images (
    uid TEXT, sop_class TEXT, series TEXT, study TEXT, patient TEXT, scan TEXT, eye TEXT, date TEXT, device TEXT,
    status TEXT, probability REAL, report TEXT, features BLOB,
    known_by TEXT, pixels INTEGER, basis TEXT, header TEXT, is_doubted INTEGER);
CREATE INDEX images_by_uid ON images (uid);
CREATE INDEX images_by_visit ON images (study, patient);
CREATE TABLE visits (
    study TEXT, patient TEXT, known_by TEXT, notes TEXT DEFAULT '', number INTEGER DEFAULT 0, basis TEXT DEFAULT '',
    report TEXT DEFAULT '', predecessor TEXT DEFAULT '', answer TEXT, changed REAL, UNIQUE (study, patient, known_by));
CREATE INDEX open_visits ON visits (changed) WHERE changed IS NOT NULL;
CREATE TABLE reports (
    uid TEXT UNIQUE, study TEXT, series TEXT, is_of_visit INTEGER, is_superseded INTEGER,
    is_filed INTEGER DEFAULT 0, is_sent INTEGER DEFAULT 0);
CREATE INDEX unfiled_reports ON reports (is_filed) WHERE is_filed = 0;
CREATE INDEX unsent_reports ON reports (is_sent) WHERE is_sent = 0;
CREATE TABLE contents (uid TEXT PRIMARY KEY, content BLOB);
CREATE TABLE unwritten_rows (cells TEXT);
"""
_OF_VISIT = "study = ? AND patient = ? AND known_by = ?"


class VisitKey(NamedTuple):
    study: str
    patient: str
    known_by: str

    @property
    def name(self) -> str:
        """For tables. No spreadsheet takes it for a number or a date."""
        return f"v{digest(tuple(self))[:16]}"


class Image(NamedTuple):
    """One instance of a visit. The instances of a volume share their `scan`, and all of its result.

    `pixels` is their checksum, and `basis` a digest of what its result rests on, if it was judged by them.
    `header` has the patient's and the study's attributes as JSON.
    It `is_doubted` if an earlier image of its visit has the same UID and other pixels.
    """

    uid: str
    sop_class: str
    series: str
    study: str
    patient: str
    scan: str
    eye: str
    date: str
    device: str
    status: str
    probability: float | None
    report: str
    features: bytes | None = None
    known_by: str = ""
    pixels: int | None = None
    basis: str = ""
    header: str = "{}"
    is_doubted: bool = False

    @property
    def visit(self) -> VisitKey:
        return VisitKey(self.study, self.patient, self.known_by)

    @property
    def is_citable(self) -> bool:
        return bool(self.uid and self.series and self.sop_class)


class Visit(NamedTuple):
    """`notes` say what has happened to its images. `number` counts its answers.

    `basis` is a digest of all that the last answer rests on.
    """

    key: VisitKey
    notes: str
    number: int
    basis: str
    report: str
    predecessor: str


class Report(NamedTuple):
    uid: str
    study: str
    series: str
    is_of_visit: bool = False
    is_superseded: bool = False

    def path(self, folder: Path) -> Path:
        return (
            folder / (SUPERSEDED if self.is_superseded else REFERRALS if self.is_of_visit else "") / f"{self.uid}.dcm"
        )


class Ledger:
    """The queries of one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute

    def _images(self, where: str, *values: str) -> Iterator[Image]:
        return map(Image._make, self._run(f"SELECT * FROM images WHERE {where} ORDER BY rowid", values))

    def images(self) -> Iterator[Image]:
        return self._images("1")

    def images_named(self, uid: str) -> list[Image]:
        return list(self._images("uid = ?", uid))

    def images_of(self, visit: VisitKey) -> list[Image]:
        return list(self._images(_OF_VISIT, *visit))

    def _open(self, visit: VisitKey) -> None:
        """A visit whose images change is open until it is answered."""
        self._run(
            "INSERT INTO visits (study, patient, known_by, changed) VALUES (?, ?, ?, ?) "
            "ON CONFLICT (study, patient, known_by) DO UPDATE SET changed = excluded.changed",
            (*visit, time.time()),
        )

    def add_image(self, image: Image) -> None:
        self._run(f"INSERT INTO images VALUES ({', '.join('?' * len(image))})", image)
        self._open(image.visit)

    def update_image(self, old: Image, new: Image) -> None:
        change = f"({', '.join(Image._fields)}) = ({', '.join('?' * len(new))})"
        where = f"{_OF_VISIT} AND scan = ? AND uid = ?"
        self._run(f"UPDATE images SET {change} WHERE {where}", (*new, *old.visit, old.scan, old.uid))
        self._open(new.visit)

    def remove_scan(self, image: Image) -> None:
        """Forget this instance and the others of its volume."""
        self._run(f"DELETE FROM images WHERE {_OF_VISIT} AND scan = ?", (*image.visit, image.scan))
        self._open(image.visit)

    def note(self, visit: VisitKey, sentence: str) -> None:
        """Every later answer for the visit has it, once."""
        query = f"UPDATE visits SET notes = trim(notes || ' ' || ?) WHERE {_OF_VISIT} AND NOT instr(notes, ?)"
        self._run(query, (sentence, *visit, sentence))

    def open_visits(self, before: float) -> Iterator[Visit]:
        """Those that lack an answer to their last image, which came before this time."""
        columns = ", ".join([*VisitKey._fields, *Visit._fields[1:]])
        query = f"SELECT {columns} FROM visits WHERE changed <= ? ORDER BY changed"
        return (Visit(VisitKey(*row[:3]), *row[3:]) for row in self._run(query, (before,)))

    def answer(self, visit: Visit, cells: Sequence[str]) -> None:
        self._run(
            "UPDATE visits SET number = ?, basis = ?, report = ?, predecessor = ?, answer = ?, changed = NULL "
            f"WHERE {_OF_VISIT}",
            (visit.number, visit.basis, visit.report, visit.predecessor, json.dumps(cells), *visit.key),
        )

    def answers(self) -> list[list[str]]:
        query = "SELECT answer FROM visits WHERE answer IS NOT NULL ORDER BY rowid"
        return [json.loads(cells) for (cells,) in self._run(query)]

    def _reports(self, where: str, *values: Any) -> list[Report]:
        query = f"SELECT {', '.join(Report._fields)} FROM reports WHERE {where} ORDER BY rowid"
        return list(map(Report._make, self._run(query, values)))

    def reports(self, uids: Iterable[str]) -> list[Report]:
        return [report for uid in dict.fromkeys(uids) for report in self._reports("uid = ?", uid)]

    def has_file(self, uid: str, folder: Path) -> bool:
        """Whether this report holds, and its file is there or about to be written."""
        is_due = self._run("SELECT 1 FROM contents WHERE uid = ?", (uid,)).fetchone()
        return any(not own.is_superseded and (is_due or own.path(folder).exists()) for own in self.reports([uid]))

    def add_report(self, report: Report, content: bytes | None) -> None:
        """Without content, its file is there already. A report that is made again is not sent again."""
        self._run(
            "INSERT INTO reports VALUES (?, ?, ?, ?, ?, 0, 0) ON CONFLICT (uid) DO UPDATE SET is_filed = 0",
            report,
        )
        if content:
            self._run("INSERT OR REPLACE INTO contents VALUES (?, ?)", (report.uid, content))

    def supersede(self, report: Report) -> None:
        self._run("UPDATE reports SET is_superseded = 1, is_filed = 0 WHERE uid = ?", (report.uid,))

    def unfiled(self) -> list[tuple[Report, bytes | None]]:
        """The reports whose file has yet to be written, with their content, or to be moved."""
        contents = dict(self._run("SELECT * FROM contents"))
        return [(report, contents.get(report.uid)) for report in self._reports("is_filed = 0")]

    def mark_filed(self) -> None:
        self._run("UPDATE reports SET is_filed = 1 WHERE is_filed = 0")
        self._run("DELETE FROM contents WHERE 1")  # Without a condition, it writes to the disk even when it is empty.

    def unsent(self) -> list[Report]:
        return self._reports("is_sent = 0 AND is_filed = 1")

    def mark_sent(self, report: Report) -> None:
        self._run("UPDATE reports SET is_sent = 1 WHERE uid = ?", (report.uid,))

    def add_rows(self, rows: Iterable[Sequence[Any]]) -> None:
        for row in rows:
            self._run("INSERT INTO unwritten_rows VALUES (?)", (json.dumps(row),))

    def unwritten_rows(self) -> list[list[Any]]:
        return [json.loads(cells) for (cells,) in self._run("SELECT cells FROM unwritten_rows ORDER BY rowid")]

    def mark_rows_written(self) -> None:
        self._run("DELETE FROM unwritten_rows")


@contextmanager
def _connected(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    try:
        uri = f"{path.resolve().as_uri()}?mode={mode}"
        with closing(sqlite3.connect(uri, timeout=60, uri=True)) as connection:
            connection.execute("PRAGMA synchronous = EXTRA")  # A commit then outlasts a loss of power.
            with connection:
                yield connection
    except sqlite3.OperationalError as error:  # As when the disk is full.
        raise OSError(f"{path} cannot be used: {error}") from error
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} is damaged ({error}). Restore the folder from a backup.") from error


@contextmanager
def transaction(path: Path) -> Iterator[Ledger]:
    """All changes of the block are kept, or none."""
    with _connected(path, "rw") as connection:
        yield Ledger(connection)


def create(path: Path) -> None:
    with _connected(path, "rwc") as connection:
        connection.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
