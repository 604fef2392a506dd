"""A new kind of image is one class and one entry of bundles.yaml."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, run_config
from dicom_files import ophthalmic, save
from monai.bundle import run
from pydicom import uid
from pydicom.sr.coding import Code

from fas_monai import InputError
from fas_monai.images.admission import Examination, ImageMeasurements, Verdict
from fas_monai.images.admission.examination import content_digest
from fas_monai.images.kinds import KINDS
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.phantoms import phantom_lesions
from fas_monai.runs import TrainedModel
from fas_monai.runs.migrations.configs import released_bundles, with_todays_keys
from fas_monai.training.bundle import generate

ENTRY = """
radiograph_fas:
  <<: *fundus
  image_kind: radiograph
  flags: {spatial_dims: 2, backbone: test_resnet, batch_size: 8, learning_rate: 0.001}
"""


@pytest.fixture
def radiograph():
    class Radiograph(ImageKind):
        name, spatial_dims, channels, has_eyes = "radiograph", 2, 3, False
        quality_measure, template_bundle, plural = "spread", "fundus_resnet_fas", "toy radiographs"
        anatomy, dicom_name = Code("39607008", "SCT", "Lung"), "radiographs"
        sop_classes, modalities = (uid.ComputedRadiographyImageStorage,), ("CR",)
        phantom_counts = dict.fromkeys(("train", "val", "test"), 40)

        def examine(self, pixels):
            facts = {"shape": list(pixels.shape[1:]), "measures": {"spread": float(pixels.std())}}
            return Examination(ImageMeasurements(**facts, content=content_digest(pixels)), pixels)

        def faults(self, image, admission):
            if image.measures["spread"] < 0.01:
                yield Verdict("ungradable", "it is flat")

        def prepare(self, image, size, preprocess, mask):
            return 1 - image[:, : size[0], : size[1]].expand(3, -1, -1)

        def preparation_text(self, size, preprocess):
            return f"A corner of {size} is inverted."

        def phantom(self, rng, label, minority):
            lesions = phantom_lesions(rng, np.mgrid[-1:1:40j, -1:1:40j], label, minority, 0.1)
            return rng.normal(0.5, 0.1, lesions.shape) + lesions, lesions

    yield
    del KINDS["radiograph"]


def test_a_second_2d_kind_trains_exports_and_scores_by_its_own_rules(radiograph, command, tmp_path, monkeypatch):
    source = shutil.copytree(generate.SOURCE, tmp_path / "source")
    with (source / "bundles.yaml").open("a") as file:
        file.write(ENTRY)
    monkeypatch.setattr(generate, "SOURCE", source)
    shutil.copy(ROOT / "LICENSE", tmp_path)
    for path, text in generate.generated(tmp_path).items():
        generate.write_text(path, text)
    train = tmp_path / "bundles" / "radiograph_fas" / "configs" / "train.json"
    run(config_file=str(train), output_dir=str(tmp_path / "run"), image_size=32, epochs=1, report=False, replicates=20)
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    card = (tmp_path / "model" / "docs" / "README.md").read_text(encoding="utf-8")
    assert "in toy radiographs" in card and "A corner of 32 x 32 is inverted." in card

    tested = pd.read_csv(tmp_path / "run" / "predictions.csv").query("status == 'ok'").iloc[0]
    pixels = np.load(TrainedModel(tmp_path / "run").image_root() / tested["image"])
    as_radiograph = {"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR"}
    first = save(ophthalmic(pixels, **as_radiograph), tmp_path / "in" / "1.dcm")
    save(ophthalmic(pixels * 0 + 99, **as_radiograph), tmp_path / "in" / "2.dcm")
    save(ophthalmic(pixels), tmp_path / "in" / "3.dcm")
    flags = {"dataset_dir": str(tmp_path / "in"), "predictions": str(tmp_path / "scored.csv")}
    run(config_file=str(tmp_path / "model" / "configs" / "inference.json"), **flags)
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert scored["status"][:2].tolist() == ["ok", "ungradable: it is flat"]
    assert scored["status"][2].endswith("the model takes radiographs")
    assert scored["probability"][0] == pytest.approx(tested["probability"], abs=1e-5)
    prepared = TrainedModel(tmp_path / "model").predictor().read(first).image
    torch.testing.assert_close(prepared[0], torch.from_numpy(1 - pixels[:32, :32] / 255).half())
    with pytest.raises(InputError, match="radiograph_fas"):
        run_config("inference", output_dir=tmp_path / "run", **flags)


def test_two_kinds_share_no_entry_of_a_cache(radiograph, tiny, tmp_path):
    for kind in ("fundus", "radiograph"):
        run_config("train", output_dir=tmp_path / kind, image_kind=kind, **tiny | {"cache_dir": tmp_path / "c"})
    assert list(TrainedModel(tmp_path / "radiograph").record.appearance["quartiles"]["grey"]) == ["spread"]
    assert len(list((tmp_path / "c").rglob("*.npy"))) == 2 * len(pd.read_csv(tiny["manifest"]))
    with pytest.raises(InputError, match="--unit eye"):
        run_config("train", output_dir=tmp_path / "eyes", image_kind="radiograph", unit="eye", **tiny)


@pytest.mark.parametrize(("spatial_dims", "kind"), [(2, "fundus"), (3, "oct_volume")])
def test_a_record_and_a_config_of_format_4_get_their_kind_from_spatial_dims(spatial_dims, kind, tmp_path):
    record = {"format_version": 4, "settings": {"spatial_dims": spatial_dims}, "preprocessing": None}
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert TrainedModel(tmp_path).settings["image_kind"] == kind
    config = released_bundles(4)["fundus_resnet_fas"]["train"] | {"spatial_dims": spatial_dims}
    assert with_todays_keys("train", config)["image_kind"] == kind
