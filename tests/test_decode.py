import io
import struct
import zlib

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from PIL import Image
from pydicom.encaps import encapsulate

from fas_monai import InputError
from fas_monai.images.decode import decode
from fas_monai.images.discovery import find_images
from fas_monai.images.kinds import kind_named
from fas_monai.images.transforms.fundus import prepare_fundus


@pytest.fixture
def picture():
    """Smooth, 30 x 50, with a mark in one corner."""
    rows, columns = np.mgrid[:30, :50]
    pixels = np.stack([100 + 2 * columns, 40 + 3 * rows, 30 + rows + columns], axis=-1).astype(np.uint8)
    pixels[:8, :8] += 50
    return pixels


def as_tensor(pixels):
    return np.moveaxis(np.atleast_3d(pixels), -1, 0) / 255


def dicom(pixels, photometric, bits=8):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    data.set_pixel_data(pixels, photometric, bits)
    return data


def saved(data, path):
    data.save_as(path, enforce_file_format=True)
    return path


def test_a_picture_is_the_same_tensor_in_every_format(picture, tmp_path):
    for name in ("a.png", "a.TIF", "a.bmp", "a.webp", "a.jp2", "a.j2k"):
        Image.fromarray(picture).save(tmp_path / name, lossless=True)
    np.save(tmp_path / "a.npy", picture)
    np.save(tmp_path / "channels_first.npy", np.moveaxis(picture, -1, 0))
    np.save(tmp_path / "float.npy", picture.astype(float))
    np.savez(tmp_path / "a.npz", pixels=picture, age=60)
    saved(dicom(picture, "RGB"), tmp_path / "IM0001")
    planar = dicom(picture, "RGB")
    planar.PlanarConfiguration, planar.PixelData = 1, np.moveaxis(picture, -1, 0).tobytes()
    saved(planar, tmp_path / "planar.dcm")
    whole = Image.fromarray(picture)
    whole.resize((12, 8)).save(tmp_path / "thumbnail_first.tif", save_all=True, append_images=[whole])
    for name, implicit in (("no_preamble", True), ("no_preamble.dcm", False)):
        bare = dicom(picture, "RGB")
        del bare.file_meta
        bare.save_as(tmp_path / name, implicit_vr=implicit)
    paths = [source.name for source in find_images(tmp_path, kind_named("fundus"))]
    assert len(paths) == 15
    for path in paths:
        np.testing.assert_allclose(decode(path, 2), as_tensor(picture), atol=1e-6, err_msg=path.name)


def test_a_volume_is_the_same_tensor_in_every_format(tmp_path):
    volume = np.random.default_rng(0).integers(256, size=(12, 30, 50), dtype=np.uint8)
    np.save(tmp_path / "a.npy", volume)
    np.savez(tmp_path / "a.npz", oct_bscans=volume.astype(float), slo_fundus=volume[0], race=1)
    nibabel.Nifti1Image(volume.T, np.eye(4)).to_filename(tmp_path / "converted.nii.gz")
    nibabel.Nifti1Image(volume, np.eye(4)).to_filename(tmp_path / "scripted.nii")
    saved(dicom(volume, "MONOCHROME2"), tmp_path / "a.dcm")
    scans = [Image.fromarray(scan) for scan in volume]
    scans[0].save(tmp_path / "a.tiff", save_all=True, append_images=scans[1:])
    (tmp_path / "scans").mkdir()
    for number, scan in enumerate(scans, 1):
        scan.save(tmp_path / "scans" / f"{number}.png")
    paths = [source.name for source in find_images(tmp_path, kind_named("oct_volume"))]
    assert len(paths) == 7
    for path in paths:
        np.testing.assert_allclose(decode(path, 3), volume[None] / 255, atol=1e-6, err_msg=path.name)


def test_jpeg_in_dicom_is_turned_from_ybr_to_rgb(picture, tmp_path):
    Image.fromarray(picture).save(stream := io.BytesIO(), "JPEG", quality=98, subsampling="4:2:2")
    data = dicom(picture, "RGB")
    data.PhotometricInterpretation, data.PixelData = "YBR_FULL_422", encapsulate([stream.getvalue()])
    data.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    np.testing.assert_allclose(decode(saved(data, tmp_path / "a.dcm"), 2), as_tensor(picture), atol=0.03)


def test_grey_dicom_inverted_or_in_12_bits(picture, tmp_path):
    grey = picture[..., 0]
    for data in (dicom(255 - grey, "MONOCHROME1"), dicom((grey / 255 * 4095).astype(np.uint16), "MONOCHROME2", 12)):
        np.testing.assert_allclose(decode(saved(data, tmp_path / "a.dcm"), 2), as_tensor(grey), atol=1e-3)


def test_pictures_are_read_as_a_viewer_shows_them(picture, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(picture)).save(tmp_path / "turned.jpg", exif=exif, quality=98, subsampling=0)
    Image.fromarray(picture).convert("RGBA").save(tmp_path / "rgba.png")
    Image.fromarray(picture).quantize(256).save(tmp_path / "palette.png")
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(decode(path, 2), as_tensor(picture), atol=0.05, err_msg=path.name)
    Image.fromarray(picture[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    np.testing.assert_allclose(decode(tmp_path / "deep.png", 2), as_tensor(picture[..., 0]), atol=1e-6)


@pytest.mark.parametrize(("name", "total"), [("slo_jpeg_lossless.dcm", 98_539_971), ("IM000001", 47_064_626)])
def test_real_dicom(real_data, name, total):
    pixels = decode(real_data / "dicom" / name, 2)
    assert (pixels.astype(float) * 255).round().sum() == total
    assert prepare_fundus(torch.from_numpy(pixels), (64, 64)).std() > 0.5


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.png", lambda path: None, "no such file"),
        ("a.png", lambda path: path.write_text("text"), "cannot be decoded"),
        ("a.npy", lambda path: np.save(path, np.array([{}], object)), "cannot be decoded"),
        ("a.npz", lambda path: np.savez(path, image=np.full((9, 9), None)), "allow_pickle"),
        ("a.npz", lambda path: np.savez(path, a=np.ones((9, 9)), b=np.ones((9, 9))), "unclear"),
        ("a.npz", lambda path: np.savez(path, slo_fundus=np.ones(0)), "empty"),
        ("a.npy", lambda path: np.save(path, np.full((9, 9), np.nan)), "NaN"),
        ("a.npy", lambda path: np.save(path, np.ones((12, 30, 50))), "not that of a 2D image"),
    ],
)
def test_a_bad_file_is_refused_with_its_reason(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        decode(tmp_path / name, 2)


@pytest.mark.parametrize("surround", [0.0, 1.0])
def test_the_retina_is_found_in_an_uncropped_photograph(surround):
    rows, columns = torch.meshgrid(*[torch.linspace(-1, 1, 128)] * 2, indexing="ij")
    retina = (0.5 + 0.1 * torch.sin(20 * rows * columns)) * torch.tensor([1, 0.6, 0.3])[:, None, None]
    inside = rows**2 + columns**2 < 1
    photograph = torch.full((3, 180, 300), surround)
    photograph[:, 20:148, 120:248] = retina.where(inside, surround)
    photograph[:, 160:168, 10:60] = 1 - surround  # printed text
    torch.testing.assert_close(prepare_fundus(photograph, (64, 64)), prepare_fundus(retina * inside, (64, 64)))


def test_the_size_limit_counts_each_colour(tmp_path):
    header = struct.pack(">IIBBBBB", 13_000, 13_000, 8, 2, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", b"no pixels are read")]
    content = [
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) for kind, body in chunks
    ]
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(content))
    with pytest.raises(InputError, match="over the limit"):
        decode(tmp_path / "a.png", 2)


def test_a_blank_picture_is_refused():
    with pytest.raises(InputError, match="blank"):
        prepare_fundus(torch.full((3, 64, 64), 0.5), (64, 64))
