"""An export in MONAI Deploy's own `MonaiBundleInferenceOperator`, with the real SDK."""

import shutil

import numpy as np
import pandas as pd
import pydicom
import pytest
from conftest import run_config
from dicom_files import ophthalmic, save
from test_referrals import scored  # It skips without MONAI Deploy.

from fas_monai.deploy import ExportedModel
from tests.stock_application import probabilities, read_series


def deployed(bundle, images, folder):
    for i, data in enumerate(images):
        save(data, folder / str(i) / "image.dcm")
    found = [own.probability for own in scored(folder, ExportedModel(bundle))]
    assert np.ptp(found) > 1e-3
    return found


@pytest.fixture(scope="module")
def pixels(pictures):
    """They are not square, so that swapped axes would show."""
    return [np.load(pictures.parent / name)[3:] for name in pd.read_csv(pictures)["image"][::40]]


@pytest.mark.parametrize("model", ["models/model.ts", "."])
def test_it_gives_deploys_probability_wherever_the_model_lies(model, exported, pixels, tmp_path, monkeypatch):
    expected = deployed(exported, map(ophthalmic, pixels), tmp_path / "in")
    copy = shutil.copytree(exported, tmp_path / "copy") if model == "." else shutil.copy(exported / model, tmp_path)
    monkeypatch.chdir(tmp_path / "in")
    read = [pydicom.dcmread(tmp_path / "in" / str(i) / "image.dcm").pixel_array for i in range(3)]
    first = np.moveaxis(read[0], -1, 0), {"original_channel_dim": 0}
    inputs = [*((own, {}) for own in read), read[1], first, (read[2].astype(np.uint16) * 257, {})]
    inputs.append(read_series(tmp_path / "in" / "1"))
    assert probabilities(copy, inputs)[:, 0] == pytest.approx(np.take(expected, [0, 1, 2, 1, 0, 2, 1]), abs=1e-4)


def test_an_image_that_deploy_would_not_score_gets_nan(exported, pixels):
    inputs = [0 * pixels[0], pixels[0] // 40, pixels[0][..., 1], np.stack(pixels), pixels[0]]
    found = probabilities(exported / "models" / "model.ts", [(own, {}) for own in inputs])
    assert np.isnan(found[:, 0]).tolist() == [True] * 4 + [False]


def test_a_model_of_natural_colours_keeps_its_preprocessing(tiny, pixels, command, tmp_path):
    run_config("train", output_dir=tmp_path / "run", **tiny | {"preprocess": "colour"})
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    found = probabilities(tmp_path / "model" / "models" / "model.ts", [(own, {}) for own in pixels])
    assert found[:, 0] == pytest.approx(
        deployed(tmp_path / "model", map(ophthalmic, pixels), tmp_path / "in"), abs=1e-4
    )


def test_an_oct_volume(exported_oct, tmp_path):
    run = exported_oct.with_name("run")

    scans = [np.load(run / "phantoms" / name) for name in pd.read_csv(run / "predictions.csv")["image"][:3]]
    expected = deployed(exported_oct, (ophthalmic(own, volume=True) for own in scans), tmp_path)
    for i, b_scan in enumerate(scans[2]):
        place = {
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "ImagePositionPatient": [0, 0, i],
            "PixelSpacing": [1, 1],
        }
        series = {"SeriesInstanceUID": "1.2", "StudyInstanceUID": "1.3", "InstanceNumber": i + 1}
        save(ophthalmic(b_scan, volume=True, **place, **series), tmp_path / "series" / f"{i}.dcm")
    inputs = [(scans[0], {}), read_series(tmp_path / "1"), read_series(tmp_path / "series")]
    assert probabilities(exported_oct, inputs)[:, 0] == pytest.approx(expected, abs=1e-4)
