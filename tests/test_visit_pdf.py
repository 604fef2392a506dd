"""A visit's PDF, as an independent renderer reads and draws it. The images are synthetic."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from test_deploy import assert_valid  # It skips without MONAI Deploy.
from test_referrals import anew, clinic  # noqa: F401

from fas_monai.deploy import fonts

# ruff: noqa: F811 - `clinic` is a fixture, and the names are in many scripts.

pdfium = pytest.importorskip("pypdfium2")


def page_in(folder):
    (report,) = map(pydicom.dcmread, folder.glob("*.dcm"))
    (page,) = pdfium.PdfDocument(report.EncapsulatedDocument[: report.EncapsulatedDocumentLength])
    return report, page, " ".join(page.get_textpage().get_text_bounded().split())


def pictures_on(page):
    return sorted(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]), key=lambda one: one.get_bounds()[0])


def test_it_has_the_answer_each_eye_with_its_pictures_and_the_model(clinic, tmp_path):
    model, negative, positive = clinic
    anew(tmp_path, model, (positive, "p", "L", "1.1"))
    anew(tmp_path, model, (negative, "p", "R", "1.2"))  # The first file is gone by now.
    report, page, text = page_in(tmp_path / "out" / "pdf")
    for words in (
        "REFER to an eye specialist",
        "Left eye (OS): positive",
        "Right eye (OD): negative",
        "research software",
    ):
        assert words in text
    assert f"Model: Rétine {model.version}" in text and "Synthétic, Phantom" in text and "answer 2" in text
    for picture, pixels in zip(pictures_on(page), (negative, positive), strict=True):
        shown = np.asarray(picture.get_bitmap().to_pil().convert("RGB"), float)
        errors = [np.abs(shown - one).mean() for one in (negative, positive)]
        assert np.abs(shown - pixels).mean() == min(errors) < 5
    assert (report.PatientID, report.StudyInstanceUID, report.Modality) == ("p", "1.2", "DOC")
    assert {item.ReferencedSOPInstanceUID for item in report.SourceInstanceSequence} == {"1.1", "1.2"}
    assert_valid(tmp_path / "out" / "pdf", "EncapsulatedPDF")


def test_many_images_and_long_values_stay_on_the_page(clinic, tmp_path):
    model, negative, _ = clinic
    long = {"PatientName": "=".join(["W" * 30 + "^" + "M" * 30] * 3), "Manufacturer": "W" * 64, "StationName": "(a)\\b"}
    images = [(negative // 12, "(p) Tj" + "W" * 58, "LR"[i % 2], f"1.{i}", long) for i in range(10)]
    anew(tmp_path, model, *images)
    _, page, text = page_in(tmp_path / "out" / "pdf")
    assert "RETAKE" in text and "Take the left eye again" in text and "refer the patient" in text and "(p) Tj" in text
    assert len(pictures_on(page)) == 8 and text.count("Further images: 1.") == 2
    boxes, (width, height) = np.array([one.get_bounds() for one in page.get_objects()]), page.get_size()
    assert boxes[:, 2].max() < width - 35 and boxes[:, 1].min() > height - 770  # It fits Letter too.


@pytest.mark.parametrize("name", ["Иванов^Пётр=山田^太郎=김^민준", "علی^پور=शर्मा^प्रिया=ศรีสุข^አበበ"])
def test_a_name_in_any_script_is_printed(name, clinic, tmp_path):
    if not shutil.which("fc-list") or not all(subprocess.check_output(["fc-list", f":lang={n}"]) for n in ("ko", "am")):
        pytest.skip("Fontconfig and the Noto fonts are not installed.")
    anew(tmp_path, clinic[0], (clinic[1], "p", "L", "1.1", {"PatientName": name, "SpecificCharacterSet": "ISO_IR 192"}))
    report, page, text = page_in(tmp_path / "out" / "pdf")
    assert report.PatientName == name and set(name) - set("^=") <= set(text) and "U+" not in text
    letters, drawn = page.get_textpage(), np.asarray(page.render(scale=4).to_pil().convert("L"))[::-1]
    for index in range(letters.count_chars()):
        if letters.get_text_range(index, 1) in set(name) - set("^="):
            left, bottom, right, top = (round(4 * edge) for edge in letters.get_charbox(index))
            assert drawn[bottom : top + 1, left : right + 1].min() < 128


def test_a_letter_that_no_font_has_is_shown_by_its_code_point(monkeypatch):
    monkeypatch.setattr(fonts, "_installed_font", lambda character: None)
    assert fonts.printable("Пётр 山") == ("Пётр [U+5C71]", [fonts.DEJAVU])
