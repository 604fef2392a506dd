"""A deployment's only record: an SQLite file with its models, images, visits, reports and the rows of its tables.

A result enters it in one transaction, with its report's content and its rows. The files follow from it, so a kill at
any moment neither loses nor doubles one.
"""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fas_monai.core.errors import InputError
from fas_monai.deploy.schema import SCHEMA, DeployedModel, Kind, LedgerImage, Report, TableState, Visit, VolumeResult
from fas_monai.runs.migrations.records import with_image_kind
from fas_monai.tables.writing import csv_line

LEDGER = "deploy.sqlite"

_ONE_SCAN = "visit = ? AND study = ? AND scan = ?"


def _placeholders(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))


class Ledger:
    """The queries of one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run, self._streams = connection.execute, list[sqlite3.Cursor]()

    def _stream(self, kind: Any, query: str, *values: Any) -> Iterator[Any]:
        """Rows that are read only as far as they are used."""
        self._streams.append(cursor := self._run(query, values))
        return map(kind._make, cursor)

    def close(self) -> None:
        """A query that was not read to its end would keep the file locked, even after its connection is closed."""
        for cursor in self._streams:
            cursor.close()

    def _select(self, kind: Any, table: str, where: str, *values: Any) -> list[Any]:
        query = f"SELECT {', '.join(kind._fields)} FROM {table} WHERE {where} ORDER BY rowid"
        return list(map(kind._make, self._run(query, values)))

    def create(self) -> None:
        for statement in SCHEMA.split(";"):
            self._run(statement)

    def add_model(self, model: DeployedModel, is_only: bool = False) -> None:
        """Add the model as the last of `models`. With `is_only`, remove the others."""
        self._run("DELETE FROM models WHERE ?", (is_only,))
        self._run("INSERT OR REPLACE INTO models VALUES (?, ?)", (model.key, json.dumps(model._asdict())))

    def models(self) -> dict[str, DeployedModel]:
        return {
            key: DeployedModel(**with_image_kind(json.loads(text)))
            for key, text in self._run("SELECT * FROM models ORDER BY rowid")
        }

    def has_images(self) -> bool:
        return bool(self._run("SELECT 1 FROM images").fetchone())

    def images(self) -> list[LedgerImage]:
        """All images. Every query returns images in the order in which they arrived or were last corrected."""
        return self._select(LedgerImage, "images", "1")

    def images_named(self, uid: str) -> list[LedgerImage]:
        return self._select(LedgerImage, "images", "uid = ?", uid)

    def images_of(self, visit: str) -> list[LedgerImage]:
        return self._select(LedgerImage, "images", "visit = ?", visit)

    def images_like(self, image: LedgerImage) -> list[LedgerImage]:
        """The images with the same pixels, including this one. Those of earlier formats match by checksum alone."""
        where = "pixels = ? AND (content IN (?, '') OR ? = '')"
        return self._select(LedgerImage, "images", where, image.pixels, image.content, image.content)

    def images_near(self, image: LedgerImage) -> list[LedgerImage]:
        """The images of its visit, and of its patient's visits that share its study or its date."""
        visits = (
            "SELECT ? UNION SELECT visit FROM images WHERE study = ? AND patient = ? "
            "UNION SELECT visit FROM images WHERE patient = ? AND date = ?"
        )
        values = image.visit, image.study, image.patient, image.patient or None, image.date or None
        return self._select(LedgerImage, "images", f"visit IN ({visits})", *values)

    def open_images(self) -> list[LedgerImage]:
        return self._select(LedgerImage, "images", "visit IN (SELECT key FROM visits WHERE changed IS NOT NULL)")

    def add_image(self, image: LedgerImage) -> None:
        self._run(f"INSERT INTO images VALUES ({_placeholders(image)})", image)

    def update_image(self, old: LedgerImage, new: LedgerImage) -> None:
        change = f"({', '.join(LedgerImage._fields)}) = ({_placeholders(new)})"
        values = (*new, old.visit, old.study, old.scan, old.uid)
        self._run(f"UPDATE images SET {change} WHERE {_ONE_SCAN} AND uid = ?", values)

    def remove_scan(self, image: LedgerImage) -> None:
        """Forget this instance and the others of its volume."""
        self._run(f"DELETE FROM images WHERE {_ONE_SCAN}", (image.visit, image.study, image.scan))
        self._run("DELETE FROM thumbnails WHERE scan = ?", (image.scan,))

    def add_thumbnail(self, scan: str, jpeg: bytes) -> None:
        self._run("INSERT OR IGNORE INTO thumbnails VALUES (?, ?)", (scan, jpeg))

    def thumbnails(self, images: Sequence[LedgerImage]) -> dict[str, bytes]:
        query = "SELECT * FROM thumbnails WHERE scan = ?"
        return dict(row for image in images for row in self._run(query, (image.scan,)))

    def add_volume(self, scan: str, result: VolumeResult) -> None:
        self._run("INSERT OR REPLACE INTO volumes VALUES (?, ?)", (scan, json.dumps(result._asdict())))

    def volumes(self, scans: Iterable[str]) -> dict[str, VolumeResult]:
        rows = (
            row for scan in dict.fromkeys(scans) for row in self._run("SELECT * FROM volumes WHERE scan = ?", (scan,))
        )
        return {scan: VolumeResult(**json.loads(text)) for scan, text in rows}

    def add_threshold(self, report: str, group: str, threshold: float) -> None:
        """Record whose threshold an image's report used, for a model that has one for each group."""
        self._run("INSERT OR REPLACE INTO thresholds VALUES (?, ?, ?)", (report, group, threshold))

    def as_used(self, model: DeployedModel, images: Iterable[LedgerImage]) -> DeployedModel:
        """The model with the thresholds of the groups by which it decided on these images."""
        if not model.threshold_by:
            return model
        key, query = model.key, "SELECT name FROM thresholds WHERE report = ?"
        reports = {image.report for image in images if image.model == key and image.decision is not None}
        return model.for_groups(name for report in reports for (name,) in self._run(query, (report,)))

    def visits(self) -> list[Visit]:
        return self._select(Visit, "visits", "1")

    def add_visit(self, visit: Visit) -> None:
        """Add the visit, or update only `known_by` if it exists."""
        query = f"INSERT INTO visits VALUES ({_placeholders(visit)}, NULL) ON CONFLICT (key) DO UPDATE SET known_by = ?"
        self._run(query, (*visit, visit.known_by))

    def open_visit(self, key: str) -> None:
        """Mark the visit as needing a new answer. The time is monotonic, since the wall clock may jump."""
        self._run("UPDATE visits SET changed = ? WHERE key = ?", (time.monotonic(), key))

    def is_open(self, key: str) -> bool:
        return bool(self._select(Visit, "visits", "key = ? AND changed IS NOT NULL", key))

    def open_visits(self, quiet: float = 0) -> Iterator[Visit]:
        """The open visits that have not changed for `quiet` seconds. A time in the future is from before a reboot."""
        now, where = time.monotonic(), "changed IS NOT NULL AND (changed <= ? OR changed > ?) ORDER BY changed"
        query = f"SELECT {', '.join(Visit._fields)} FROM visits WHERE {where}"
        return self._stream(Visit, query, now - quiet, now)

    def close_visit(self, visit: Visit) -> None:
        change = f"({', '.join(Visit._fields)}, changed) = ({_placeholders(visit)}, NULL)"
        self._run(f"UPDATE visits SET {change} WHERE key = ?", (*visit, visit.key))

    def note(self, visit: str, sentence: str) -> None:
        """Add a sentence to the visit's notes, unless it is there. Every later answer includes them."""
        query = "UPDATE visits SET notes = trim(notes || ' ' || ?) WHERE key = ? AND NOT instr(notes, ?)"
        self._run(query, (sentence, visit, sentence))

    def reports(self, uids: Iterable[str]) -> list[Report]:
        return [report for uid in dict.fromkeys(uids) for report in self._select(Report, "reports", "uid = ?", uid)]

    def lineage(self, *lineages: str) -> list[Report]:
        return [one for name in dict.fromkeys(lineages) for one in self._select(Report, "reports", "lineage = ?", name)]

    def has_file(self, uid: str, folder: Path) -> bool:
        """Whether this report holds, and its file is there or about to be written."""
        is_unfiled = self._run("SELECT 1 FROM contents WHERE uid = ?", (uid,)).fetchone()
        current = (report for report in self.reports([uid]) if not report.is_superseded)
        return any(is_unfiled or (folder / report.file).exists() for report in current)

    def add_report(self, report: Report, content: bytes | None) -> None:
        """Add a report, with no `content` if its file exists. A report that is made again is not sent again."""
        query = f"INSERT INTO reports VALUES ({_placeholders(report)}, 0) ON CONFLICT (uid) DO UPDATE SET is_filed = 0"
        self._run(query, report)
        if content:
            self._run("INSERT OR REPLACE INTO contents VALUES (?, ?)", (report.uid, content))

    def supersede(self, reports: Iterable[Report]) -> None:
        """Mark reports as superseded, so that they are never sent."""
        for report in reports:
            query = "UPDATE reports SET is_superseded = 1, is_due = 0, is_filed = 0 WHERE uid = ? AND NOT is_superseded"
            self._run(query, (report.uid,))

    def unfiled(self) -> list[tuple[Report, bytes | None]]:
        """The reports whose file has yet to be written, with their content, or to be moved."""
        contents = dict(self._run("SELECT * FROM contents"))
        return [(report, contents.get(report.uid)) for report in self._select(Report, "reports", "is_filed = 0")]

    def mark_filed(self) -> None:
        self._run("UPDATE reports SET is_filed = 1 WHERE is_filed = 0")
        self._run("DELETE FROM contents WHERE 1")  # Without a condition, it writes to the disk even when it is empty.

    def due(self, kind: Kind) -> Iterator[Report]:
        """The reports of one kind that wait for the archive, oldest first."""
        query = f"SELECT {', '.join(Report._fields)} FROM reports WHERE is_due = 1 AND kind = ? ORDER BY rowid"
        return self._stream(Report, query, kind)

    def is_filed(self, report: Report) -> bool:
        return bool(self._select(Report, "reports", "uid = ? AND is_filed", report.uid))

    def mark_offered(self, report: Report, was_offered: bool = True) -> None:
        self._run("UPDATE reports SET was_offered = ? WHERE uid = ?", (was_offered, report.uid))

    def mark_done(self, report: Report) -> None:
        self._run("UPDATE reports SET is_due = 0 WHERE uid = ?", (report.uid,))

    def table(self, name: str) -> TableState:
        return next(iter(self._select(TableState, "tables", "name = ?", name)), TableState(name))

    def set_table(self, state: TableState) -> None:
        self._run(f"INSERT OR REPLACE INTO tables VALUES ({_placeholders(state)})", state)

    def rows_about(self, name: str, subject: str) -> dict[int, dict[str, Any]]:
        """A table's rows of one image's UID or one visit's key, by their number."""
        query = "SELECT rowid, cells FROM rows WHERE name = ? AND subject = ? ORDER BY rowid"
        return {number: json.loads(cells) for number, cells in self._run(query, (name, subject))}

    def put_row(self, name: str, subject: str, cells: Mapping[str, Any], number: int | None = None) -> None:
        """Add a row, or replace the one with this number. A new column goes at the table's end."""
        state = self.table(name)
        known = json.loads(state.columns)
        columns = list(dict.fromkeys([*known, *cells]))
        if columns != known or (number is not None and number <= state.last_row):
            self.set_table(state._replace(columns=json.dumps(columns), is_stale=True))
        values = number, name, subject, len(columns), csv_line(map(cells.get, columns)), json.dumps(cells)
        fields = "rowid, name, subject, width, line, cells"
        query = f"INSERT OR REPLACE INTO rows ({fields}) VALUES ({_placeholders(values)})"
        self._run(query, values)

    def lines(self, name: str, after: int = 0) -> list[tuple[int, int, str]]:
        """The number of each later row, how many cells it has, and these as CSV."""
        query = "SELECT rowid, width, line FROM rows WHERE name = ? AND rowid > ? ORDER BY rowid"
        return self._run(query, (name, after)).fetchall()


@contextmanager
def connected(path: Path, writes: bool = True) -> Iterator[sqlite3.Connection]:
    """One transaction: all changes of the block are kept, or none. No other writer comes between its queries."""
    try:
        uri = f"{path.resolve().as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, timeout=60, uri=True, isolation_level=None)) as connection:
            connection.execute("PRAGMA synchronous = EXTRA")  # A commit then outlasts a loss of power.
            with connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
    except sqlite3.OperationalError as error:  # As when the disk is full.
        raise OSError(f"{path} cannot be used: {error}") from error
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} is damaged ({error}). Restore the folder from a backup.") from error


@contextmanager
def transaction(path: Path, writes: bool = True) -> Iterator[Ledger]:
    with connected(path, writes) as connection, closing(Ledger(connection)) as ledger:
        yield ledger
