"""A visit's answer on one page, as an Encapsulated PDF. Eye clinics' viewers show these, and seldom an SR."""

import datetime
import io
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

import highdicom as hd
from fpdf import FPDF
from pydicom import Dataset, uid
from pydicom.valuerep import DA, TM

from fas_monai.deploy import codes, documents
from fas_monai.deploy.fonts import printable
from fas_monai.deploy.origin import on_one_line
from fas_monai.deploy.referrals import Eye, VisitAnswer, scans_of
from fas_monai.deploy.report import cite
from fas_monai.deploy.schema import LedgerImage, Report

logging.getLogger("fontTools").setLevel(logging.ERROR)  # It names each table that it leaves out of an embedded font.

_BANNERS = {
    "refer": ("REFER to {}", (176, 32, 32)),
    "no referral": ("NO REFERRAL", (24, 110, 60)),
    "retake": ("RETAKE: no result yet", (160, 90, 0)),
    "withdrawn": ("WITHDRAWN: earlier answers do not hold", (80, 80, 80)),
}
# In millimetres. The page fits both A4 and Letter.
_MARGIN, _WIDTH, _COLUMN, _PICTURE, _FOOTER = 15, 180, 88, 42, 243
_ABBREVIATIONS = {"left": " (OS)", "right": " (OD)"}


class _Page(FPDF):
    def __init__(self) -> None:
        super().__init__(format="A4")
        self.set_margins(_MARGIN, 12)
        self.set_auto_page_break(False)
        self.add_page()

    def _font_for(self, text: str, size: float, bold: bool) -> str:
        """Choose the font, and return the text as it can be printed. A PDF's own Helvetica costs no embedding."""
        if is_latin := max(text, default="") <= "\xff":
            self.set_font("helvetica", "B" * bold, size)
        else:
            text, fonts = printable(text)
            families = [f"{font.path.stem}-{font.number}".lower() for font in fonts]
            for family, font in zip(families, fonts, strict=True):
                if family not in self.fonts:
                    self.add_font(family, fname=font.path, collection_font_number=font.number)
            self.set_font(families[0], size=size)
            self.set_fallback_fonts(families[1:])
        self.set_text_shaping(not is_latin)
        return text

    def paragraph(self, text: str, size: float, lines: int, bold: bool = False, width: float = _WIDTH) -> None:
        """Write text at the current position. If it needs more than `lines` lines, it is made smaller, and then cut."""
        text, height = self._font_for(on_one_line(text), size, bold), 0.45 * size
        room = lines * height

        def wrapped() -> list[str]:
            return self.multi_cell(width, height, text, align="L", dry_run=True, output="LINES")  # type: ignore[return-value]

        if self.get_string_width(text) > width - 2 and len(wrapped()) > lines:
            self.set_font_size(size := 0.75 * size)
            lines = int(room / (height := 0.45 * size))
            if len(parts := wrapped()) > lines:
                text = text[: sum(map(len, parts[:lines])) - 3] + "..."
        self.multi_cell(width, height, text, align="L", new_x="LEFT", new_y="NEXT")


def _name(person: str) -> str:
    """DICOM has the family name first, and up to three ways of writing it."""
    ways = (" ".join(way.replace("^", ", ", 1).replace("^", " ").split()).strip(", ") for way in person.split("="))
    return " / ".join(filter(None, ways))


def _day(digits: str) -> str:
    with suppress(ValueError):
        return datetime.date.fromisoformat(digits).isoformat()
    return digits


def _patient(page: _Page, answer: VisitAnswer) -> None:
    header = answer.header
    issuer = f" ({header['IssuerOfPatientID']})" if "IssuerOfPatientID" in header else ""
    devices = sorted({image.device for image in answer.images} - {""})
    facts = {
        "Patient": _name(header.get("PatientName", "")),
        "Patient ID": header.get("PatientID", "") + issuer,
        "Birth date, sex": ", ".join(
            filter(None, [_day(header.get("PatientBirthDate", "")), header.get("PatientSex")])
        ),
        "Study date": answer.date or _day(header.get("StudyDate", "")),
        "Accession number": header.get("AccessionNumber", ""),
        "Device": ", ".join(devices),
    }
    for label, value in facts.items():
        if value or label.startswith("Patient"):
            top = page.y
            page.paragraph(label, 10, 1, bold=True, width=36)
            page.set_xy(_MARGIN + 36, top)
            page.paragraph(value or "not given", 10, 2, width=_WIDTH - 36)
            page.set_xy(_MARGIN, max(page.y, top + 4.5) + 0.5)


def _banner(page: _Page, answer: VisitAnswer) -> None:
    title, colour = _BANNERS[answer.referral]
    page.ln(2)
    page.set_font("helvetica", "B", 18)
    page.set_text_shaping(False)
    with page.local_context(fill_color=colour, text_color=(255, 255, 255)):
        page.cell(_WIDTH, 12, f" {title.format(answer.model.specialist)}", fill=True, new_x="LMARGIN", new_y="NEXT")
    page.ln(2)


def _caption(image: LedgerImage, eye: Eye) -> str:
    if image.decision is None:
        return image.status
    is_counted = image in eye.images and eye.decision is not None
    result = "positive" if image.decision else "negative"
    return f"{result}, {image.probability:.3f}" if is_counted else "gradable, but gives no result"


def _eye(page: _Page, eye: Eye, answer: VisitAnswer, thumbnails: Mapping[str, bytes], left: float, top: float) -> float:
    """Draw one eye's result and its images, the worst first. Returns the y position below them."""
    page.set_xy(left, top)
    state = "no image" if eye.state == "missing" else eye.state
    page.paragraph(f"{eye.name.capitalize()}{_ABBREVIATIONS.get(eye.side, '')}: {state}", 13, 1, True, _COLUMN)
    across = 4 // len(answer.eyes)
    most = 2 * across
    scans = scans_of([image for image in answer.images if image.eye == eye.side])
    scans.sort(key=lambda scan: (scan.decision or 0, scan in eye.images, scan.probability or 0), reverse=True)
    top = page.y + 1
    side = 2 * _PICTURE + 2 if len(scans) == 1 and scans[0].scan in answer.volumes else _PICTURE
    for index, scan in enumerate(scans[:most]):
        x, y = left + 1 + index % across * (_PICTURE + 2), top + index // across * (_PICTURE + 6)
        page.rect(x, y, side, side)
        if jpeg := thumbnails.get(scan.scan):
            page.image(io.BytesIO(jpeg), x, y, side, side, keep_aspect_ratio=True)
        else:
            page.set_xy(x + 8, y + _PICTURE / 2 - 2)
            page.paragraph("No picture is kept.", 8, 1, width=_PICTURE)
        page.set_xy(x - 1, y + side + 0.5)
        b_scan = f", {volume.name}" if (volume := answer.volumes.get(scan.scan)) else ""
        page.paragraph(_caption(scan, eye) + b_scan, 8, 1, width=side + 2)
    if len(scans) > most:
        page.set_x(left)
        page.paragraph(f"Further images: {len(scans) - most}.", 8, 1, width=_COLUMN)
    return page.y


def page_of(answer: VisitAnswer, number: int, thumbnails: Mapping[str, bytes]) -> bytes:
    page, model = _Page(), answer.model
    page.set_draw_color(170)
    page.paragraph(f"Screening for {model.title}", 15, 1, bold=True)
    page.paragraph(" ".join([documents.RESEARCH, *model.notes]), 9, 2)
    page.ln(2)
    _patient(page, answer)
    _banner(page, answer)
    for sentence in answer.advice:
        page.paragraph(sentence, 11, 2)
    top = page.y + 3
    if answer.images:
        # As a clinician faces the patient, the right eye is on the left.
        columns = zip(reversed(answer.eyes), (_MARGIN, _MARGIN + _WIDTH - _COLUMN), strict=False)
        top = max(_eye(page, eye, answer, thumbnails, left, top) for eye, left in columns) + 3
    page.set_xy(_MARGIN, top)
    unknown = sum(scan.eye not in model.sides for scan in scans_of(answer.images))
    notes = [*answer.notes, *[f"Images of no one known eye, which are not shown: {unknown}."] * bool(unknown)]
    page.paragraph(" ".join(notes), 9, max(int((_FOOTER - top) / 4.1), 1))
    page.line(_MARGIN, _FOOTER, _MARGIN + _WIDTH, _FOOTER)
    page.set_xy(_MARGIN, _FOOTER + 2)
    cleared = "An eye" if model.has_eyes else "A study"
    fields = f" {cleared} is cleared by {model.fields} gradable images." if (model.fields or 0) > 1 else ""
    threshold = f", at the threshold {model.threshold:.4g}" * (model.stated_threshold is not None)
    page.paragraph(f"Model: {model.label}{threshold}.{fields} {model.sentence}", 8, 4)
    made = datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
    replaces = ", and replaces all earlier ones" * (number > 1)
    page.paragraph(f"This is answer {number} for this visit{replaces}. It was made on {made}.", 8, 1)
    page.paragraph("The pictures are reduced, and are not for diagnosis. No clinician has verified this report.", 8, 1)
    return bytes(page.output())


def pdf_report(report: Report, number: int, answer: VisitAnswer, thumbnails: Mapping[str, bytes]) -> bytes:
    patient = documents.with_header(Dataset(), answer.header)
    document = hd.SOPClass(
        study_instance_uid=report.study,
        sop_class_uid=uid.EncapsulatedPDFStorage,
        modality="DOC",
        transfer_syntax_uid=uid.ExplicitVRLittleEndian,
        **documents.identifiers(report, answer.model, number),
    )
    document.update(patient)
    document.DocumentTitle = f"Research AI referral: {codes.REFERRALS[answer.referral].meaning}"
    document.ConceptNameCodeSequence = []
    document.ConversionType, document.BurnedInAnnotation, document.AcquisitionDateTime = "WSD", "YES", ""
    now = datetime.datetime.now()
    document.ContentDate, document.ContentTime = DA(now.date()), TM(now.time())
    if sources := _sources(cite(answer.images)):
        document.SourceInstanceSequence = sources
    content = page_of(answer, number, thumbnails)
    document.MIMETypeOfEncapsulatedDocument, document.EncapsulatedDocumentLength = "application/pdf", len(content)
    document.EncapsulatedDocument = content + b"\0" * (len(content) % 2)
    return documents.as_file(document)


def _sources(images: Sequence[Dataset]) -> list[Dataset]:
    items = [Dataset() for _ in images]
    for item, image in zip(items, images, strict=True):
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = image.SOPClassUID, image.SOPInstanceUID
    return items
