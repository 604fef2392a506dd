"""OCT volumes as devices and converters store them."""

import io
import shutil
import subprocess

import nibabel
import numpy as np
import pytest
from dicom_files import in_stack, ophthalmic, save
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from retinas import retina, volume

from fas_monai import InputError
from fas_monai.images.decode import decode
from fas_monai.images.discovery import find_images
from fas_monai.images.kinds import kind_named

SERIES = {"SeriesInstanceUID": "1.2.3", "StudyInstanceUID": "1.2.4"}


def assert_is(source, expected):
    np.testing.assert_allclose(decode(source, 3)[0], expected / 255, atol=1e-6)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(("count", "frames", "dims"), [(6, 12, 3), (None, 12, 3), (None, 3, 2), (24, 12, 3)])
def test_a_wrong_frame_count_is_named(count, frames, dims, compressed, tmp_path):
    data = ophthalmic(volume()[:frames], volume=True, NumberOfFrames=count)
    if compressed:
        streams = [io.BytesIO() for _ in range(frames)]
        for scan, stream in zip(volume(), streams, strict=False):
            Image.fromarray(scan).save(stream, "JPEG")
        data.PixelData = encapsulate([stream.getvalue() for stream in streams], has_bot=False)
        data.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    with pytest.raises(InputError, match=f"frame count .* holds {frames} frames"):
        decode(save(data, tmp_path / "a.dcm"), dims)


@pytest.mark.parametrize("mark", [np.finfo(np.float32).max, np.nan, -np.inf, -9999])
@pytest.mark.parametrize("suffix", [".npy", ".nii", ".tif"])
def test_no_data_becomes_background(mark, suffix, tmp_path):
    scans, path = volume() / np.float32(255), tmp_path / f"a{suffix}"
    scans[:, :3, -4:] = mark
    first, *others = map(Image.fromarray, scans)
    {
        ".npy": lambda: np.save(path, scans),
        ".nii": lambda: nibabel.Nifti1Image(scans.T, np.eye(4)).to_filename(path),
        ".tif": lambda: first.save(path, save_all=True, append_images=others),
    }[suffix]()
    found = decode(path, 3)[0]
    np.testing.assert_allclose(found[:, 3:], volume()[:, 3:] / 255, atol=1e-6)
    assert found[:, :3].max() < 40 / 255


@pytest.mark.parametrize("name", ["IR.tif", "B0.tif", "B13.tif"])
def test_a_localizer_among_the_b_scans_is_named(name, tmp_path):
    for number, scan in enumerate(volume(), 1):
        Image.fromarray(scan).save(tmp_path / f"B{number}.tif")
    Image.fromarray(retina()[..., 0]).resize((64, 48)).save(tmp_path / name)
    with pytest.raises(InputError, match=name):
        decode(tmp_path, 3)


@pytest.mark.parametrize("suffix", ["png", "dcm"])
def test_a_missing_b_scan_is_noticed(suffix, tmp_path):
    for number, scan in enumerate(volume(), 1):
        path = tmp_path / f"{number}.{suffix}"
        save(ophthalmic(scan, True, InstanceNumber=number, **SERIES), path) if suffix == "dcm" else Image.fromarray(
            scan
        ).save(path)
    (tmp_path / f"5.{suffix}").unlink()
    with pytest.raises(InputError, match="gap after 4"):
        decode(tmp_path, 3)


def test_frames_come_in_stack_order(tmp_path):
    order = np.random.default_rng(0).permutation(12)
    assert_is(save(in_stack(ophthalmic(volume()[order], volume=True), order + 1), tmp_path / "a"), volume())


@pytest.mark.parametrize("other", [{"ImageLaterality": "L"}, {"SeriesInstanceUID": "1.2.5"}])
def test_each_eye_and_series_of_a_folder_is_a_volume(other, tmp_path):
    for seed, changes in enumerate([{}, other]):
        for number, scan in enumerate(volume(seed), 1):
            data = ophthalmic(scan, volume=True, InstanceNumber=number, **SERIES | changes)
            save(data, tmp_path / f"{seed}_{(5 * number) % 13}")
    first, second = find_images(tmp_path, kind_named("oct_volume"))
    assert_is(first.paths, volume(0))
    assert_is(second.paths, volume(1))
    with pytest.raises(InputError, match="2 series or eyes"):
        decode(tmp_path, 3)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_volume_in_three_instances_is_one(numbered, tmp_path):
    for part, name in enumerate("cab"):
        data = ophthalmic(volume()[4 * part : 4 * part + 4], volume=True, InstanceNumber=part + 1, **SERIES)
        save(in_stack(data, 4 * part + np.arange(1, 5)) if numbered else data, tmp_path / name)
    shutil.copy(tmp_path / "a", tmp_path / "sent twice")
    (source,) = find_images(tmp_path, kind_named("oct_volume"), b_scans=12)
    assert_is(source.paths, volume())
    assert_is(tmp_path, volume())
    if numbered:
        with pytest.raises(InputError, match=r"part of a volume, whose B-scans 5, 6, 7 .*missing"):
            decode([tmp_path / "c", tmp_path / "b"], 3)


@pytest.mark.parametrize("numbered", [True, False])
def test_repeated_scans_of_one_series_stay_apart(numbered, tmp_path):
    for seed in range(2):
        data = ophthalmic(volume(seed), volume=True, InstanceNumber=seed + 1, **SERIES)
        save(in_stack(data, range(1, 13)) if numbered else data, tmp_path / str(seed))
    assert [len(source.paths) for source in find_images(tmp_path, kind_named("oct_volume"), b_scans=12)] == [1, 1]


@pytest.mark.skipif(not shutil.which("dcm2niix"), reason="dcm2niix is not on the PATH.")
@pytest.mark.parametrize("orientation", [None, [1, 0, 0, 0, 1, 0], [0, 0, -1, 0, 1, 0], [1, 0, 0, 0, 0, -1]], ids=str)
def test_a_nifti_from_dcm2niix_is_its_dicom(orientation, tmp_path):
    save(in_stack(ophthalmic(volume(), volume=True), range(1, 13), orientation), tmp_path / "a.dcm")
    subprocess.run(["dcm2niix", "-f", "a", tmp_path], check=True, capture_output=True)
    assert_is(tmp_path / "a.nii", volume())


@pytest.mark.parametrize("signs", [(1, 1, 1), (1, -1, 1), (-1, 1, 1), (-1, -1, 1), (1, -1, -1)], ids=str)
def test_a_reoriented_nifti_is_the_same_volume(signs, tmp_path):
    affine = np.diag([-0.01, -0.004, 0.1, 1])
    affine[:3, 3] = 3, 4, 5
    turned = nibabel.Nifti1Image(volume().T, affine).as_reoriented(np.c_[range(3), signs])
    turned.to_filename(tmp_path / "a.nii")
    assert_is(tmp_path / "a.nii", volume())
