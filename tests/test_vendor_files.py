"""The files of OCT devices give the pixels that were written to them."""

import numpy as np
import pytest
from PIL import Image

from fas_monai.core.errors import InputError
from fas_monai.images.decode import decode
from fas_monai.images.discovery import find_images
from fas_monai.images.kinds import kind_named
from fas_monai.images.stack_discovery import find_scans
from tests.vendor_files import reflectance, write_e2e, write_fda, write_vol, write_xml

GREY = np.random.default_rng(0).integers(1, 250, (7, 24, 40), dtype=np.uint8)
WRITERS = {
    "vol": lambda folder, grey: write_vol(folder / "scan.vol", reflectance(grey)),
    "e2e": lambda folder, grey: write_e2e(folder / "SCAN.E2E", reflectance(grey)),
    "xml": write_xml,
    "fda": lambda folder, grey: write_fda(folder / "scan.fda", grey),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_raster_is_a_volume_and_a_line_scan_an_image(tmp_path, name):
    assert np.array_equal(np.rint(255 * decode(WRITERS[name](tmp_path, GREY), 3)[0]), GREY)
    (line := tmp_path / "line").mkdir()
    assert np.array_equal(np.rint(255 * decode(WRITERS[name](line, GREY[:1]), 2)[0]), GREY[0])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("share", [0.02, 0.5, 0.97])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name, share):
    path = WRITERS[name](tmp_path, GREY)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError):
        decode(path, 3)


def test_a_vol_files_mark_for_no_data_is_black(tmp_path):
    values = reflectance(GREY)
    values[:, :, :3] = np.finfo(np.float32).max
    assert not decode(write_vol(tmp_path / "scan.vol", values), 3)[..., :3].any()


def test_what_is_not_one_whole_raster_is_refused_with_its_cause(tmp_path):
    values = reflectance(GREY)
    lacking = write_xml(tmp_path / "lacking", GREY)
    for picture in lacking.parent.glob("*.tif"):
        picture.unlink()
    for path, cause in [
        (write_e2e(tmp_path / "eyes.e2e", values, values), "2 OCT series"),
        (write_xml(tmp_path / "eyes", GREY, GREY), "2 OCT series"),
        (write_e2e(tmp_path / "part.e2e", values, kept=4), "4 of its 7 B-scans"),
        (write_e2e(tmp_path / "star.e2e", values, pattern=5), "a radial scan"),
        (write_vol(tmp_path / "circle.vol", values[:1], pattern=2), "a circular scan"),
        (lacking, r"its B-scan \w+\.tif is missing"),
    ]:
        with pytest.raises(InputError, match=cause):
            decode(path, 3)


def test_the_folder_of_an_xml_export_is_read_in_the_exports_order(tmp_path):
    first = write_xml(tmp_path / "eye", GREY)
    assert np.array_equal(decode(first.parent, 3), decode(first, 3))
    second = write_xml(first.parent, GREY[::-1], name="other.xml")
    with pytest.raises(InputError, match="2 Heidelberg exports"):
        decode(first.parent, 3)
    assert [source.name for source in find_images(tmp_path, kind_named("oct_volume"))] == [first, second]


def test_the_folder_of_a_line_scan_is_that_scan(tmp_path):
    assert np.array_equal(np.rint(255 * decode(write_xml(tmp_path, GREY[:1]).parent, 2)[0]), GREY[0])


@pytest.mark.parametrize(("find", "kind"), [(find_images, "oct_volume"), (find_scans, "bscan")])
def test_a_picture_that_no_export_names_is_not_lost(tmp_path, find, kind):
    export = write_xml(tmp_path, GREY)
    Image.fromarray(GREY[0]).save(other := tmp_path / "other patient.tif")
    assert [source.name for source in find(tmp_path, kind_named(kind))] == [export, other]


def test_without_eyepy_the_message_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("fas_monai.core.errors.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install \"fas_monai\[eyepy\]\""):
        decode(WRITERS["vol"](tmp_path, GREY), 3)
