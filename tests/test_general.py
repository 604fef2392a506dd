"""general_resnet_fas: any 2D image, with no retina and no eyes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from conftest import FORKS, config, omits, run_config
from dicom_files import ophthalmic, save
from monai.data import MetaTensor
from monai.transforms import RandRotated, Rotate
from PIL import Image
from pydicom import Dataset, uid
from radiographs import grey, radiograph

from fas_monai import InputError
from fas_monai.cli import main
from fas_monai.deploy.stock import ArrayPreprocessing
from fas_monai.images.admission import Admission
from fas_monai.images.kinds import kind_named
from fas_monai.images.transforms.batches import batched
from fas_monai.runs import TrainedModel
from tests.clinic import Archive, Service, calling
from tests.hospital import until

KIND, BUNDLE = kind_named("general"), "general_resnet_fas"
BUNDLED = Path(pydicom.__file__).parent / "data" / "test_files"
RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
FLAGS = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "epochs": 1, "replicates": 20, "amp": False}
FLAGS |= {"attribute": "group", "finding": "synthetic lesions"}


def item(**values):
    made = Dataset()
    made.update(values)
    return made


def table(first, entries, bits):
    made = Dataset()
    made.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    made.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [made]


def linear(x, centre, width):
    """PS3.3, C.11.2.1.2.1."""
    return np.clip((x - (centre - 0.5)) / (width - 1) + 0.5, 0, 1)


X, WINDOW = RAMP.astype(float), {"WindowCenter": 1000, "WindowWidth": 500}
DISPLAYS = {
    "nothing stated": ({}, X / 4095),
    "a window": (WINDOW, linear(X, 1000, 500)),
    "the first of two windows": ({"WindowCenter": [1000, 9], "WindowWidth": [500, 9]}, linear(X, 1000, 500)),
    "an empty window": ({"WindowCenter": "", "WindowWidth": ""}, X / 4095),
    "a rescale first": (WINDOW | {"RescaleSlope": 0.5, "RescaleIntercept": -24}, linear(X / 2 - 24, 1000, 500)),
    "a falling rescale": (WINDOW | {"RescaleSlope": -1, "RescaleIntercept": 2000}, linear(2000 - X, 1000, 500)),
    "MONOCHROME1 last": (WINDOW | {"photometric": "MONOCHROME1"}, 1 - linear(X, 1000, 500)),
    "a sigmoid": (WINDOW | {"VOILUTFunction": "SIGMOID"}, 1 / (1 + np.exp(-4 * (X - 1000) / 500))),
    "an exact window": (WINDOW | {"VOILUTFunction": "LINEAR_EXACT"}, np.clip((X - 1000) / 500 + 0.5, 0, 1)),
    "a long 8-bit table, before a window": (
        WINDOW | {"VOILUTSequence": table(100, np.arange(1024) // 4, 8)},
        (X - 100).clip(0, 1023) // 4 / 255,
    ),
    "a modality table": ({"ModalityLUTSequence": table(0, np.arange(4096) * 16, 16)}, X * 16 / 65535),
    "CT without a window": (
        {"Modality": "CT", "RescaleSlope": 2, "RescaleIntercept": -1024},
        (2 * X / 4095).clip(0, 1),
    ),
    "functional groups": (
        {
            "SharedFunctionalGroupsSequence": [
                item(
                    PixelValueTransformationSequence=[item(RescaleSlope=2, RescaleIntercept=0)],
                    FrameVOILUTSequence=[item(**WINDOW)],
                )
            ]
        },
        linear(2 * X, 1000, 500),
    ),
}


@pytest.mark.parametrize(("header", "expected"), DISPLAYS.values(), ids=DISPLAYS)
def test_grey_dicom_is_shown_as_the_standard_says(header, expected, tmp_path):
    path = save(grey(RAMP, **header), tmp_path / "1.dcm")
    np.testing.assert_allclose(KIND.decode(path)[0], expected, atol=1e-6)
    plain = X / 4095 if header.get("photometric") is None else 1 - X / 4095
    np.testing.assert_allclose(kind_named("fundus").decode(path)[0], plain, atol=1e-6)


def test_real_ct_mr_and_ultrasound_files_are_read():
    ct, mr, us = (pydicom.dcmread(BUNDLED / f"{name}.dcm") for name in ("CT_small", "MR_small", "examples_rgb_color"))
    hounsfield = ct.pixel_array + float(ct.RescaleIntercept)
    np.testing.assert_allclose(KIND.decode(ct.filename)[0] * 4095 - 1024, hounsfield, atol=1e-3)
    np.testing.assert_allclose(KIND.decode(mr.filename)[0], linear(mr.pixel_array, 600, 1600), atol=1e-6)
    np.testing.assert_allclose(KIND.decode(us.filename) * 255, np.moveaxis(us.pixel_array, -1, 0), atol=1e-4)
    files = [Path(data.filename) for data in (ct, mr, us)]
    verdicts = [
        [str(Admission([32, 32], appearance, image_kind="general").read([path])[0]) for path in files]
        for appearance in ({}, {"modalities": ["CT", "US"]})
    ]
    refusal = "refused: wrong modality: it is MR, and the model was trained on CT, US"
    assert verdicts == [["ok"] * 3, ["ok", refusal, "ok"]]


def test_one_picture_gives_one_input_from_8_bits_16_bits_and_dicom(tmp_path):
    picture = np.random.default_rng(0).integers(40, 120, (48, 40), dtype=np.uint8)
    Image.fromarray(picture).save(tmp_path / "8.png")
    Image.fromarray(picture.astype(np.uint16) * 257).save(tmp_path / "16.png")
    save(radiograph(picture), tmp_path / "1.dcm")
    for path in tmp_path.iterdir():
        prepared = KIND.prepare(torch.from_numpy(KIND.decode(path)), (48, 40), "colour", None)
        np.testing.assert_allclose(prepared, np.stack([picture / 255] * 3), atol=1e-6)


def test_blank_and_raw_images_are_refused(tmp_path):
    admission = Admission([32, 32], {}, image_kind="general")
    red = save(ophthalmic(np.full((9, 9, 3), (200, 0, 0), np.uint8)), tmp_path / "red.dcm")
    raw = save(grey(RAMP, SOPClassUID=uid.DigitalXRayImageStorageForProcessing), tmp_path / "raw.dcm")
    assert admission.read([red])[0].reason == "the image is blank"
    assert "For Processing" in admission.read([raw])[0].reason


@pytest.mark.parametrize("shape", [(3, 20, 30), (1, 5, 20, 30)])
def test_a_batch_is_rotated_as_monai_rotates_each_image(shape):
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    turned = batched(RandRotated("image", range_x=(0.3, 0.3), prob=1))(images.clone())
    rotate = Rotate(0.3 if len(shape) == 3 else (0.3, 0, 0))
    np.testing.assert_allclose(turned, np.stack([rotate(image).numpy() for image in images]), atol=1e-4)
    assert batched(RandRotated("image", range_x=0.3, mode="nearest")) is None


def test_the_augmentation_neither_mirrors_nor_turns_an_image_on_its_side():
    steps = {step["_target_"]: step for step in json.loads(Path(config(BUNDLE, "train")).read_text())["augment"]}
    assert set(steps) == {"RandRotated", "RandSpatialCropd", "RandScaleIntensityd"}
    assert steps["RandRotated"]["range_x"] < np.radians(20)


def test_it_trains_on_phantoms_without_a_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(type(KIND), "phantom_counts", dict.fromkeys(("train", "val", "test"), 40))
    run_config("train", BUNDLE, output_dir=tmp_path, backbone="test_resnet", epochs=1, report=False)
    trained = TrainedModel(tmp_path)
    assert trained.record.synthetic and not trained.settings["pretrained"] and not trained.admission.modalities
    assert pd.read_csv(tmp_path / "predictions.csv")["probability"].notna().mean() > 0.9


def picture_of(seed, label=0):
    return (KIND.phantom(np.random.default_rng(seed), label, False)[0][..., 0].clip(0, 1) * 255).astype(np.uint8)


def write_site(folder, first_seed=0, **changes):
    """Two radiographs of each patient. Their names and the column `side` say left and right, and mean no eye."""
    rows = []
    for index in range(120):
        patient, side = index // 2, ("left", "right", "left", "left")[index % 4]
        label, name = patient // 5 % 2, f"{patient}_{side}{index % 2}.dcm"
        save(radiograph(picture_of(first_seed + index, label), **changes), folder / name)
        split = ("train", "train", "val", "val", "test")[patient % 5]
        rows.append(
            (name, label, first_seed + patient, "front" if index == 8 else side, "ab"[patient // 10 % 2], split)
        )
    pd.DataFrame(rows, columns=["image", "label", "patient", "side", "group", "split"]).to_csv(
        folder / "site.csv", index=False
    )
    return folder / "site.csv"


@pytest.fixture(scope="module")
def knees(tmp_path_factory):
    """A folder with `images`, the `run` that counts patients, and its exported `model`."""
    root = tmp_path_factory.mktemp("knees")
    flags = FLAGS | {"image_size": [40, 32], "unit": "patient", "epochs": 2, "batch_size": 8, "learning_rate": 0.01}
    run_config("train", BUNDLE, manifest=write_site(root / "images"), output_dir=root / "run", **flags)
    main(["export", str(root / "run"), "--out", str(root / "model")])
    return root


def test_no_eye_is_found_in_a_column_or_a_name(knees, command, tmp_path):
    run_config(
        "evaluate", BUNDLE, output_dir=knees / "model", manifest=knees / "images/site.csv", eval_dir=tmp_path / "e"
    )
    command("audit", knees / "run", "--out", tmp_path / "a", "--replicates", 20)
    is_gradable = pd.read_csv(knees / "run" / "predictions.csv").groupby("patient")["probability"].count() == 2
    for folder in (knees / "run", tmp_path / "e", tmp_path / "a"):
        metrics = pd.read_csv(folder / "metrics.csv").query("attribute.isna()").set_index("metric")
        assert metrics.loc["gradable_share", "value"] == pytest.approx(is_gradable.mean())
        page = " ".join((folder / "report.html").read_text(encoding="utf-8").split())
        assert "The metrics count 12 patients" in page and " eye" not in page.partition("<body")[2]
    with pytest.raises(InputError, match="show no eye"):
        run_config("evaluate", BUNDLE, output_dir=knees / "run", unit="eye", eval_dir=tmp_path / "eyes")


def test_the_export_names_its_modality_and_no_eye(knees):
    card = (knees / "model" / "docs" / "README.md").read_text(encoding="utf-8")
    metadata = json.loads((knees / "model" / "configs" / "metadata.json").read_text(encoding="utf-8"))
    assert "only the modality DX" in card and "resized to 40 x 32" in card and omits(card, "each eye")
    assert not any(word in card + metadata["task"] + metadata["description"] for word in (" eye", "retin", "fundus"))
    assert metadata["network_data_format"]["inputs"]["image"]["modality"] == "DX"


def test_adapting_to_another_modality_moves_the_model_to_it(knees, command, capsys, tmp_path):
    site = write_site(tmp_path / "site", 1000, Modality="CR", SOPClassUID=uid.ComputedRadiographyImageStorage)
    command("adapt", knees / "run", "--manifest", site, "--out", tmp_path / "new", "--replicates", 20)
    assert "takes the modality DX, and the new one CR" in capsys.readouterr().out
    files = [knees / "images" / "0_left0.dcm", tmp_path / "site" / "0_left0.dcm"]
    for run, expected in ((knees / "run", ["ok", "refused"]), (tmp_path / "new", ["refused", "ok"])):
        assert [result.verdict.status for result in TrainedModel(run).predict(files)] == expected


def test_12_bits_in_a_16_bit_file_reach_the_backbone_as_8_bits_do(knees, tmp_path):
    rows = pd.read_csv(knees / "images" / "site.csv").head(40).assign(image=lambda rows: rows["image"] + ".png")
    for index, name in enumerate(rows["image"]):
        Image.fromarray(picture_of(index).astype(np.uint16) * 16).save(tmp_path / name)
    rows.to_csv(tmp_path / "dark.csv", index=False)
    run_config("train", BUNDLE, manifest=tmp_path / "dark.csv", output_dir=tmp_path / "run", report=False, **FLAGS)
    dark, bright = (TrainedModel(run).predictor().network.adapter for run in (tmp_path / "run", knees / "run"))
    image = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(dark(image / 16), bright(image))


def test_monai_deploys_series_is_refused_since_it_has_no_window(knees):
    trained = TrainedModel(knees / "model")
    admission = {"image_size": [40, 32], "appearance": trained.admission.appearance, "image_kind": "general"}
    prepare = ArrayPreprocessing(trained.preprocessing["transforms"], (3, 40, 32), admission)
    images = (MetaTensor(picture_of(0), meta=meta) for meta in ({}, {"SeriesInstanceUID": "1.2"}))
    assert [prepare({"image": image})["status"] for image in images] == ["ok", "refused"]


@pytest.fixture(scope="module")
def clinic(knees):
    """The model with a threshold between its scores, a negative picture and a positive one."""
    pytest.importorskip("holoscan")
    from fas_monai.deploy.model import ExportedModel

    pictures = [picture_of(500 + index, index % 2) for index in range(6)]
    files = [save(radiograph(picture), knees / "new" / f"{index}.dcm") for index, picture in enumerate(pictures)]
    results = TrainedModel(knees / "model").predict(files)
    scored = sorted((result.logits[0], index) for index, result in enumerate(results) if result.logits is not None)
    threshold = float(torch.tensor(scored[-1][0] + scored[-2][0]).div(2).sigmoid())
    return ExportedModel(knees / "model", threshold), pictures[scored[0][1]], pictures[scored[-1][1]]


def test_a_study_is_a_visit_with_one_answer_and_no_eye(clinic, command, tmp_path):
    from test_deploy import assert_valid, comments, hd
    from test_referrals import deploy
    from test_visit_pdf import page_in, pictures_on

    model, negative, positive = clinic
    raw = {"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}
    studies = {
        "1.1": [(negative, {}), (negative, raw), (negative, {"Modality": "CT", "SOPClassUID": uid.CTImageStorage})],
        "1.2": [(negative, {}), (positive, {"ImageLaterality": "R"})],
        "1.3": [(negative, {}), (negative * 0, {})],
        "1.4": [(positive, {"Modality": "CR"})],
    }
    for study, images in studies.items():  # All are of one patient, day and device.
        for index, (picture, changes) in enumerate(images):
            save(radiograph(picture, StudyInstanceUID=study, **changes), tmp_path / "in" / f"{study}.{index}.dcm")
    visits, out = deploy(tmp_path, model).set_index("study_uid"), tmp_path / "out"
    assert visits["referral"].to_dict() == {"1.1": "no referral", "1.2": "refer", "1.3": "retake"}
    assert visits.loc["1.3", "note"].startswith("Take the study again: an image was refused (the image is blank).")
    results = pd.read_csv(out / "results.csv", index_col="file")
    assert results.loc["1.4.0.dcm", "note"] == "wrong modality: it is CR, and the model was trained on DX"
    assert not {"eye", "left", "right"} & {*results, *visits}

    def sites(report):
        groups = report.content.get_image_measurement_groups()
        return [(site.value.meaning, site.laterality.meaning) for group in groups for site in group.finding_sites]

    of_images, of_visits = (list(map(hd.sr.srread, folder.glob("*.dcm"))) for folder in (out, out / "referrals"))
    assert sorted(site for report in of_images for site in sites(report)) == [("Knee", "Left")] * 3 + [
        ("Knee", "Right")
    ]
    assert not any(map(sites, of_visits)) and not any("eye" in comments(report) for report in of_images + of_visits)
    for path in (out / "pdf").glob("*.dcm"):
        if pydicom.dcmread(path).StudyInstanceUID != "1.2":
            path.unlink()
    _, page, text = page_in(out / "pdf")
    assert "REFER to a specialist" in text and "Study: positive" in text and "eye" not in text
    assert len(pictures_on(page)) == 2
    command("monitor", out, "--out", tmp_path / "monitor")
    assert " eye" not in (tmp_path / "monitor" / "report.html").read_text(encoding="utf-8").partition("<body")[2]
    assert_valid(out)
    assert_valid(out / "referrals")


@pytest.mark.slow
def test_serve_takes_radiographs_and_says_why_not_another_modality(clinic, knees, tmp_path):
    model, _, positive = clinic
    images = [radiograph(positive, PatientID="SECRET1"), pydicom.dcmread(BUNDLED / "CT_small.dcm")]
    images[0].compress(uid.RLELossless)
    flags = "--threshold", model.rule.threshold
    with (
        Archive() as archive,
        Service(FORKS, knees / "model", tmp_path / "out", *flags, "--forward", archive.address) as service,
    ):
        for image in images[::-1]:
            with calling(service.port, kind=image.SOPClassUID, syntax=image.file_meta.TransferSyntaxUID) as link:
                assert link.send_c_store(image).Status == 0
        service.answer(1, "refer")
        until(lambda: archive.answers(1) == archive.answers(1, 9002) == ["refer"], 60)
    assert pd.read_csv(tmp_path / "out" / "results.csv")["note"][0].startswith("wrong modality: it is CT")


def test_the_service_knows_each_storage_class_that_it_accepts():
    from pynetdicom.service_class import StorageServiceClass
    from pynetdicom.sop_class import uid_to_service_class

    assert {uid.DermoscopicPhotographyImageStorage, uid.MRImageStorage} <= set(KIND.sop_classes)
    assert [name.name for name in KIND.sop_classes if uid_to_service_class(name) is not StorageServiceClass] == []


@pytest.mark.slow
def test_explain_takes_a_kind_without_a_measure_of_quality(knees, command, tmp_path):
    flags = FLAGS | {"manifest": knees / "images" / "site.csv"}
    run_config("train", BUNDLE, output_dir=tmp_path / "run", report=False, **flags)
    command("explain", tmp_path / "run", "--out", tmp_path / "why", "--replicates", 20)
    (page,) = (path.read_text(encoding="utf-8") for path in (tmp_path / "why").glob("*.html"))
    assert omits(page, "Quality is the measure") and "The tests on features used" in page
