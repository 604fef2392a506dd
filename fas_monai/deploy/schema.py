"""The ledger's tables, and the types of their rows."""

import math
import uuid
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from fas_monai.core.eye_words import NO_EYE, SIDES
from fas_monai.core.files import digest
from fas_monai.images.kinds import has_eyes

FORMAT_VERSION = 3
LONGEST_UID = 64
SUPERSEDED = "superseded"
SYNTHETIC = "The model was trained on SYNTHETIC phantoms, and this result says nothing about a patient."

Kind = Literal["image", "visit", "pdf"]
REPORT_FOLDERS: dict[Kind, str] = {"image": "", "visit": "referrals", "pdf": "pdf"}

# Every query for one visit has an index, so that its cost does not grow with the folder.
SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE models (key TEXT UNIQUE, description TEXT);
CREATE TABLE images (
    uid TEXT, sop_class TEXT, series TEXT, study TEXT, patient TEXT, scan TEXT, eye TEXT, date TEXT, device TEXT,
    status TEXT, probability REAL, report TEXT, features BLOB, known_by TEXT, pixels INTEGER, basis TEXT, header TEXT,
    is_doubted INTEGER, model TEXT, decision INTEGER, reason TEXT, field TEXT, content TEXT, visit TEXT);
CREATE INDEX images_by_uid ON images (uid);
CREATE INDEX images_by_visit ON images (visit);
CREATE INDEX images_by_study ON images (study, patient);
CREATE INDEX images_by_date ON images (patient, date);
CREATE INDEX images_by_pixels ON images (pixels);
CREATE TABLE thumbnails (scan TEXT UNIQUE, jpeg BLOB);
CREATE TABLE volumes (scan TEXT UNIQUE, result TEXT);
CREATE TABLE thresholds (report TEXT UNIQUE, name TEXT, threshold REAL);
CREATE TABLE visits (
    key TEXT UNIQUE, study TEXT, patient TEXT, known_by TEXT, notes TEXT, number INTEGER, basis TEXT, header TEXT,
    referral TEXT, model TEXT, changed REAL);
CREATE INDEX open_visits ON visits (changed) WHERE changed IS NOT NULL;
CREATE TABLE reports (
    uid TEXT UNIQUE, study TEXT, series TEXT, kind TEXT, subject TEXT, lineage TEXT,
    is_superseded INTEGER, is_due INTEGER, was_offered INTEGER, is_filed INTEGER);
CREATE INDEX reports_by_lineage ON reports (lineage);
CREATE INDEX unfiled_reports ON reports (is_filed) WHERE is_filed = 0;
CREATE INDEX due_reports ON reports (kind) WHERE is_due = 1;
CREATE TABLE contents (uid TEXT PRIMARY KEY, content BLOB);
CREATE TABLE tables (
    name TEXT UNIQUE, columns TEXT, last_row INTEGER, is_stale INTEGER, size INTEGER, modified INTEGER,
    checksum INTEGER);
CREATE TABLE rows (name TEXT, subject TEXT, width INTEGER, line TEXT, cells TEXT);
CREATE INDEX rows_by_table ON rows (name);
CREATE INDEX rows_by_subject ON rows (name, subject);
"""


def derived_uid(*parts: Any) -> str:
    """The same parts give the same UID, so an archive takes a report that is made again for the one it has."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, ascii(('fas_monai', parts))).int}"


class DeployedModel(NamedTuple):
    """A model at one threshold, as far as a visit's report and the monitor need it after it has been replaced.

    `score` names its first output. `finding` has the disease's `name`, `code` and `scheme`, and `title` says what is
    present or absent, which is the finding itself only if a negative result `rules_out_finding`. Where it
    `joins_findings`, as with `--refer`, an image's probability is the highest of theirs, and has no one threshold.
    Only a model that scores a volume by its highest B-scan has `threshold_chosen_on`.

    A model whose thresholds are by the attribute `threshold_by` has each group's in `group_thresholds`, and says it
    in `group_sentences`. `for_groups` gives the model as one result states it.
    """

    name: str
    version: str
    threshold: float
    synthetic: bool = False
    reference: dict[str, Any] | None = None
    has_referral: bool = True
    score: str = ""
    fields: int | None = None
    spatial_dims: int | None = None
    finding: dict[str, Any] | None = None
    rules_out_finding: bool = False
    joins_findings: bool = False
    title: str = "the finding that the model detects"
    label_rule: str = ""
    sentence: str = ""
    image_kind: str | None = None
    threshold_chosen_on: str = ""
    threshold_by: str = ""
    group_thresholds: dict[str, float] | None = None
    group_sentences: dict[str, str] | None = None
    group: str = ""

    @property
    def _identity(self) -> tuple[Any, ...]:
        return self.name, self.version, self.group_thresholds or float(self.threshold)

    @property
    def key(self) -> str:
        return digest(self._identity)[:16]

    @property
    def has_eyes(self) -> bool:
        return has_eyes(self.image_kind)

    @property
    def sides(self) -> tuple[str, ...]:
        """The values of an image's `eye` that a visit must clear."""
        return SIDES if self.has_eyes else (NO_EYE,)

    @property
    def specialist(self) -> str:
        return "an eye specialist" if self.has_eyes else "a specialist"

    def for_groups(self, names: Iterable[str]) -> "DeployedModel":
        """With the threshold and the sentences of these groups. The threshold is NaN unless they have just one."""
        if not (self.group_thresholds and self.group_sentences):
            return self
        names = sorted(set(names))
        thresholds = {self.group_thresholds[name] for name in names}
        return self._replace(
            threshold=thresholds.pop() if len(thresholds) == 1 else math.nan,
            sentence=" ".join([*(self.group_sentences[name] for name in names), self.sentence]),
            group="; ".join(name or "unknown" for name in names),
        )

    @property
    def stated_threshold(self) -> float | None:
        """The threshold that an image's probability is compared with, if there is just one."""
        return None if self.joins_findings or math.isnan(self.threshold) else self.threshold

    @property
    def shown_threshold(self) -> str:
        """The threshold as text, or each group's."""
        each = (f"{value:.4g} for {name or 'unknown'}" for name, value in (self.group_thresholds or {}).items())
        return ", ".join(each) or f"{self.threshold:.4g}"

    @property
    def label(self) -> str:
        """The version ends with a digest of the weights."""
        return f"{self.name} {self.version}"

    @property
    def notes(self) -> list[str]:
        return [SYNTHETIC] * self.synthetic

    def uid(self, *parts: Any) -> str:
        return derived_uid(*self._identity, *parts)


class LedgerImage(NamedTuple):
    """One instance of a visit. The instances of a volume share their `scan`, and all of its result.

    Attributes:
        known_by: tells apart people with the same id: its issuer, or without an id the name, birth date and sex.
        pixels: the checksum of this instance's pixels. `content` is a longer digest, of the whole scan.
        basis: a digest of what the result rests on, if the image was judged by its pixels.
        header: the patient's and the study's attributes, as JSON.
        is_doubted: whether an earlier image of its study has the same UID and other pixels.
        model: the key of the model that read it.
        decision: 1 if it refers and 0 if not. Without a result it is None, and `reason` says why.
        field: the part of the retina that the header says it shows.
        visit: the key of its visit.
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
    model: str = ""
    decision: int | None = None
    reason: str = ""
    field: str = ""
    content: str = ""
    visit: str = ""

    @property
    def is_citable(self) -> bool:
        return all(0 < len(uid) <= LONGEST_UID for uid in (self.uid, self.series, self.sop_class))

    def has_patient_of(self, other: "LedgerImage") -> bool:
        """An id without an issuer is taken for the same id with one, since an archive may add the issuer."""
        lacks_issuer = bool(self.patient) and not (self.known_by and other.known_by)
        return self.patient == other.patient and (self.known_by == other.known_by or lacks_issuer)

    def has_study_of(self, other: "LedgerImage") -> bool:
        return self.study == other.study and self.has_patient_of(other)


class VolumeResult(NamedTuple):
    """Of a volume's `b_scans`, the one with this `number` decided. It is a `frame` of an instance, or all of it.

    `positive` and `withheld` list numbers of B-scans, and `caution` says if the threshold is too low for so many.
    """

    b_scans: int
    number: int
    file: str
    uid: str
    sop_class: str
    frame: int | None
    positive: str
    withheld: str
    caution: str

    @property
    def name(self) -> str:
        return f"B-scan {self.number} of {self.b_scans}"

    @property
    def sentence(self) -> str:
        lists = (("Positive B-scans", self.positive), ("Without a result", self.withheld))
        return " ".join([f"{self.name} decided.", *(f"{title}: {numbers}." for title, numbers in lists if numbers)])


class Visit(NamedTuple):
    """Its reports are filed in `study`, which is the first of its images' studies.

    `notes` say what has happened to its images, and `number` counts its answers. The last of these is `referral`, by
    `model`. Its reports have the attributes in `header`, and `basis` is a digest of all that it rests on.
    """

    key: str
    study: str
    patient: str
    known_by: str
    notes: str = ""
    number: int = 0
    basis: str = ""
    header: str = "{}"
    referral: str = ""
    model: str = ""

    @classmethod
    def of(cls, study: str, patient: str, known_by: str) -> "Visit":
        """A new visit. The key starts with a letter, so that no spreadsheet reads it as a number or a date."""
        return cls(f"v{digest((study, patient, known_by))[:16]}", study, patient, known_by)


class Report(NamedTuple):
    """`subject` is its image's UID or its visit's key. Reports that replace one another share their `lineage`.

    It `is_due` while the archive should get it. Once it `was_offered`, the archive may hold it.
    """

    uid: str
    study: str
    series: str
    kind: Kind
    subject: str
    lineage: str
    is_superseded: bool = False
    is_due: bool = True
    was_offered: bool = False

    @property
    def file(self) -> str:
        """Within the deployment's folder."""
        return f"./{SUPERSEDED if self.is_superseded else REPORT_FOLDERS[self.kind]}/{self.uid}.dcm"


def visit_lineage(key: str, kind: Kind) -> str:
    return f"{key} {kind}"


class TableState(NamedTuple):
    """A CSV file as it was last written, with the rows up to `last_row`. It `is_stale` if one of those has changed."""

    name: str
    columns: str = "[]"
    last_row: int = 0
    is_stale: bool = True
    size: int = -1
    modified: int = 0
    checksum: int = 0
