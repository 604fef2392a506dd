"""Single OCT B-scans: their preprocessing, their admission, and the OCT bundles that train on them."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import config, run_config, slow
from dicom_files import ophthalmic, save
from monai.bundle import ConfigParser, ckpt_export
from PIL import Image, ImageDraw
from pydicom import uid
from scipy import ndimage

from fas_monai import InputError
from fas_monai.images.admission import Admission
from fas_monai.images.bscans import band, find_tissue, prepare_bscans
from fas_monai.images.kinds import kind_named
from fas_monai.images.phantoms import write_phantoms
from fas_monai.runs import TrainedModel
from fas_monai.runs.migrations.configs import released_bundles, with_todays_keys
from fas_monai.training.manifest_kind import check_bundle

BSCAN, SIZE = kind_named("bscan"), (64, 128)
OCT_BUNDLES = ["oct_resnet_fas", "oct_densenet_fas"]


def stack_band(scans):
    return band(np.stack([find_tissue(scan).tissue for scan in scans]), scans.shape[1])


def scan(surface=150, swelling=0):
    """A synthetic retina of 80 rows in a frame of 400. A swelling lifts its middle, and fills it with dark fluid."""
    rows, columns = np.mgrid[:400, :512]
    lift = swelling * np.exp(-(((columns - 256) / 190) ** 2))
    top, bottom = surface - lift, surface + 80
    level = 0.1 + 0.35 * ((rows >= top) & (rows < bottom)) + 0.35 * (np.abs(rows - bottom + 6) < 6)
    level[(rows > top + 25) & (rows < surface + 25) & (columns % 40 > 6)] = 0.1
    return (level + np.random.default_rng(0).normal(0, 0.03, level.shape)).clip(0, 1).astype(np.float32)


def prepared(pixels):
    return BSCAN.prepare(torch.from_numpy(pixels.reshape(-1, *pixels.shape[-2:])), SIZE, "contrast", None)[0].numpy()


def verdict(pixels):
    measurements = BSCAN.examine(pixels[None].astype(np.float32)).measurements
    return str(Admission(SIZE, {"smallest": [400, 512]}, image_kind="bscan").judge(measurements))


def test_the_retina_fills_the_input_wherever_it_lies_and_however_bright_it_is():
    image = prepared(scan())
    is_retina = image.mean(axis=1) > -1
    assert 0.75 < is_retina.mean() < 0.9 and not is_retina[[0, -1]].any()
    assert np.abs(prepared(0.2 + 0.5 * scan()) - image).max() < 1e-3
    assert np.abs(prepared(scan(surface=275)) - image).mean() < 0.1
    both = prepare_bscans(torch.from_numpy(np.stack([scan(), np.zeros_like(scan())])), SIZE)
    assert np.array_equal(both[0], image) and (both[1] == -2).all()
    rows = stack_band(np.stack([scan(100), scan(200)]))
    assert 70 < rows.start < 100 and 280 < rows.stop < 310


@pytest.mark.parametrize(
    "mark",
    [
        lambda pen: pen.polygon([(0, 0), (511, 0), (511, 20), (0, 135)], "white"),
        lambda pen: pen.polygon([(0, 399), (511, 399), (511, 300)], "white"),
        lambda pen: pen.text((10, 350), "OD 200 um  Q: 31", "white", font_size=16),
        lambda pen: pen.line([(256, 0), (256, 399)], "lime", 2),
    ],
    ids=["wedge above", "wedge below", "print", "a line in colour"],
)
def test_wedges_and_overlays_leave_the_input_as_it_is(mark):
    picture, file = Image.fromarray((255 * scan()).astype(np.uint8)).convert("RGB"), io.BytesIO()
    mark(ImageDraw.Draw(picture))
    picture.save(file, "JPEG", quality=95, subsampling=0)
    marked = np.moveaxis(np.asarray(Image.open(file), np.float32) / 255, -1, 0)
    difference = np.abs(prepared(marked) - prepared(scan()))
    assert difference.mean() < 0.06 and difference.mean(axis=0).max() < 0.25


def test_admission_names_what_is_wrong_with_a_scan():
    noise = np.random.default_rng(0).normal(0.1, 0.03, (400, 512)) * np.linspace(1.5, 0.5, 400)[:, None]
    assert verdict(scan()) == "ok"
    assert verdict(noise) == "ungradable: it holds noise and almost no signal"
    assert verdict(np.hstack([scan()[:, :150], noise[:, 150:] / 2])) == "ungradable: most of it holds no signal"
    assert verdict(scan(surface=-35)) == verdict(scan(surface=360)) == "ungradable: the frame cuts the retina off"
    assert verdict(np.zeros((400, 512))) == "refused: the image is blank"
    assert verdict(scan()[::16, ::16]).startswith("refused: its size, 25 x 32,")


@pytest.mark.parametrize("swelling", [60, 140, 260])
def test_severe_oedema_is_kept_whole_and_admitted_even_where_it_leaves_the_frame(swelling):
    swollen = scan(swelling=swelling)
    assert verdict(swollen) == "ok"
    assert stack_band(swollen[None]).start <= max(150 - swelling, 0)


def test_real_scans_of_severe_oedema_with_white_wedges_are_admitted(real_data):
    for number in range(1, 62, 6):
        pixels = BSCAN.decode(real_data / "oct_macula" / "dme" / f"{number}.jpg")
        assert verdict(pixels[0]) == "ok"
        assert ndimage.uniform_filter(prepared(pixels), 12).max() < 1.9  # No white area is left.


@pytest.fixture(scope="module")
def bscans(tmp_path_factory):
    """The manifest of 72 synthetic B-scans."""
    kind = kind_named("bscan")
    kind.phantom_counts = dict.fromkeys(("train", "val", "test"), 24)
    return write_phantoms(tmp_path_factory.mktemp("bscans"), kind)


@pytest.fixture(scope="module")
def run(bscans, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "bscans"
    flags = tiny | {"manifest": bscans, "image_size": "32,64", "batch_size": 8}
    run_config("train", "oct_resnet_fas", output_dir=folder, **flags)
    return folder


def parsed(content, **flags):
    parser = ConfigParser(content)
    parser.update({key: str(value) for key, value in flags.items()} | {"attribute": "group"})
    return parser.get_parsed_content("settings"), [type(step).__name__ for step in parser.get_parsed_content("augment")]


@pytest.mark.parametrize("bundle", OCT_BUNDLES)
def test_an_oct_bundle_follows_its_manifest(bundle, bscans, volumes):
    def shipped(*names):
        return ConfigParser.load_config_files([config(bundle, name) for name in ("train", *names)])

    for content in (shipped(), with_todays_keys("train", released_bundles(4)[bundle]["train"])):
        settings, steps = parsed(content, manifest=bscans)
        assert (settings.image_kind, settings.spatial_dims, settings.image_size) == ("bscan", 2, [128, 256])
        assert settings.pretrained and steps == [
            "RandAffined",
            "RandAdjustContrastd",
            "RandGaussianNoised",
            "RandFlipd",
        ]
    assert parsed(shipped("gpu"), manifest=bscans)[0].image_size == [256, 512]
    for flags in ({"manifest": volumes}, {}):
        settings, steps = parsed(shipped(), **flags)
        assert (settings.image_kind, settings.spatial_dims, settings.batch_size) == ("oct_volume", 3, 8)
        assert steps == ["RandFlipd", "RandFlipd", "RandScaleIntensityd"]


@pytest.mark.parametrize("stray", ["volume", slow("single B-scan")])
def test_a_manifest_of_volumes_and_bscans_is_refused(stray, bscans, volumes, tiny, tmp_path):
    most, other = (bscans, volumes) if stray == "volume" else (volumes, bscans)
    rows = pd.read_csv(most)
    rows.loc[len(rows) - 1, "image"] = str(other.parent / pd.read_csv(other)["image"][0])  # In the test split.
    rows.to_csv(tmp_path / "m.csv", index=False)
    flags = tiny | {"manifest": tmp_path / "m.csv", "dataset_dir": most.parent}
    with pytest.raises(InputError, match=rf"mixes volumes and single B-scans \(row {len(rows) + 1} is a {stray}\)"):
        run_config("train", "oct_resnet_fas", output_dir=tmp_path / "run", **flags)


def test_a_bundle_for_other_images_names_the_right_one(bscans, tiny, tmp_path):
    with pytest.raises(InputError, match=r"are OCT B-scans.*oct_resnet_fas"):
        run_config("train", output_dir=tmp_path, **tiny | {"manifest": bscans})
    with pytest.raises(InputError, match=r"no OCT B-scans.*fundus_resnet_fas"):
        run_config("train", "oct_resnet_fas", output_dir=tmp_path, **tiny)


def test_grey_photographs_are_not_taken_for_bscans(real_data, tmp_path):
    for number, path in enumerate(sorted((real_data / "odir5k" / "preprocessed_images").iterdir())[:7]):
        Image.open(path).getchannel("G").save(tmp_path / f"{number}.png")
    for photographs in (sorted(tmp_path.iterdir()), sorted((real_data / "dicom").iterdir())):
        check_bundle(photographs, "fundus")
        with pytest.raises(InputError, match="no OCT B-scans"):
            check_bundle(photographs, "bscan")
    with pytest.raises(InputError, match="are OCT B-scans"):
        check_bundle(sorted((real_data / "bscans" / "octdl").iterdir()), "fundus")


def test_a_run_on_bscans_scores_single_frame_dicom_as_it_was_tested(run, bscans, pictures, tmp_path):
    assert TrainedModel(run).record.input_shape == [1, 32, 64]
    assert pd.read_csv(run / "predictions.csv")["probability"].std() > 1e-3
    tested = pd.read_csv(run / "predictions.csv").query("status == 'ok'").iloc[0]
    photograph = np.load(pictures.parent / pd.read_csv(pictures)["image"][0])
    save(ophthalmic(np.load(bscans.parent / tested["image"]), volume=True), tmp_path / "in" / "a" / "1.dcm")
    save(ophthalmic(photograph), tmp_path / "in" / "b" / "2.dcm")
    Image.fromarray(photograph).resize((128, 128)).save(tmp_path / "in" / "c.png")
    flags = {"output_dir": run, "dataset_dir": tmp_path / "in", "predictions": tmp_path / "p.csv"}
    run_config("inference", "oct_resnet_fas", **flags)
    scored = pd.read_csv(tmp_path / "p.csv")
    assert scored["probability"][0] == pytest.approx(tested["probability"], abs=1e-5)
    assert scored["status"][1].endswith("the model takes ophthalmic tomography")
    assert scored["status"][2] == "refused: it is unlike the images that the model was trained on"
    with pytest.raises(InputError, match="oct_resnet_fas: use that bundle"):
        run_config("inference", **flags)


@pytest.mark.slow
def test_a_run_on_bscans_is_exported_as_one(run, command, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    command("export", run, "--out", model := tmp_path / "model", "--onnx")
    assert "in OCT B-scans" in (model / "docs" / "README.md").read_text(encoding="utf-8")
    metadata = json.loads((model / "configs" / "metadata.json").read_text(encoding="utf-8"))
    image = metadata["network_data_format"]["inputs"]["image"]
    assert (image["num_channels"], image["spatial_shape"]) == (1, [32, 64])
    files = {"meta_file": str(model / "configs/metadata.json"), "config_file": str(model / "configs/inference.json")}
    ckpt_export("network_def", str(tmp_path / "model.ts"), str(model / "models" / "model.pt"), **files)
    trained = TrainedModel(run)
    first = pd.read_csv(run / "predictions.csv").query("status == 'ok'")["image"].iloc[0]
    batch = trained.predictor().read(trained.image_root() / first).image.float()[None]
    expected = trained.predictor().network(batch).detach()
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.ts")(batch), expected)
    session = onnxruntime.InferenceSession(model / "models" / "model.onnx")
    np.testing.assert_allclose(session.run(None, {"image": batch.numpy()})[0], expected, atol=1e-4)


@pytest.mark.slow
def test_deploy_and_serve_answer_for_single_frame_tomography(run, bscans, command, tmp_path, caplog):
    from test_deploy import results  # These skip without MONAI Deploy and pynetdicom.
    from test_serve import calling, referrals, service, until

    command("export", run, "--out", model := tmp_path / "model")
    tested = pd.read_csv(run / "predictions.csv").query("status == 'ok'")[:2]
    scans = [
        ophthalmic(np.load(bscans.parent / name), volume=True, ImageLaterality=eye, StudyInstanceUID="1.2.3")
        for name, eye in zip(tested["image"], "LR", strict=True)
    ]
    for number, data in enumerate(scans):
        save(data, tmp_path / "in" / f"{number}.dcm")
    command("deploy", model, "--input", tmp_path / "in", "--out", tmp_path / "deployed")
    with service(model, tmp_path / "served", caplog) as port:
        with calling(port, kind=uid.OphthalmicTomographyImageStorage) as link:
            assert [link.send_c_store(data).Status for data in scans] == [0, 0]
        until(lambda: len(referrals(tmp_path / "served")))
    refers = (tested["probability"] >= TrainedModel(run).record.threshold).any()
    for folder in (tmp_path / "deployed", tmp_path / "served"):
        found = results(folder).set_index("sop_instance_uid")["probability"].astype(float)
        assert found[[data.SOPInstanceUID for data in scans]].tolist() == pytest.approx(tested["probability"], abs=1e-5)
        assert referrals(folder)["referral"].tolist() == ["refer" if refers else "no referral"]


@pytest.mark.slow
def test_a_run_on_bscans_is_evaluated_explained_and_adapted(run, bscans, command, tmp_path):
    run_config("evaluate", "oct_resnet_fas", output_dir=run, eval_dir=tmp_path / "eval", replicates=20)
    again, first = (pd.read_csv(folder / "predictions.csv")["probability"] for folder in (tmp_path / "eval", run))
    np.testing.assert_allclose(again, first, atol=1e-5)
    command("explain", run, "--out", tmp_path / "explained")
    assert "data:image/jpeg" in (tmp_path / "explained" / "report.html").read_text(encoding="utf-8")
    rng, rows = np.random.default_rng(1), [(f"{i}.npy", i % 2, f"p{i}", "majority") for i in range(80)]
    for name, label, *_ in rows:
        np.save(tmp_path / name, (255 * BSCAN.phantom(rng, label, False)[0].clip(0, 1)).astype(np.uint8))
    pd.DataFrame(rows, columns=["image", "label", "patient", "group"]).to_csv(tmp_path / "site.csv", index=False)
    command("adapt", run, "--manifest", tmp_path / "site.csv", "--out", tmp_path / "adapted")
    adapted = TrainedModel(tmp_path / "adapted")
    assert adapted.kind.name == "bscan" and adapted.record.adaptation
