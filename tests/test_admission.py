import json

import matplotlib.cbook
import numpy as np
import pandas as pd
import pytest
from dicom_files import code, ophthalmic, save
from PIL import Image, ImageDraw
from pydicom import uid
from retinas import retina, volume
from scipy.ndimage import gaussian_filter, uniform_filter1d
from sklearn.datasets import load_sample_images

from benchmarks.spoiled_images import FAULTS, SURROUNDS
from fas_monai.images.admission import Admission, describe, examine
from fas_monai.images.kinds import kind_named

DISC = retina().any(axis=-1, keepdims=True)
# What a model of an earlier release knows of its training images.
STORED = {
    "smallest": [256] * 2,
    "largest": [256] * 2,
    "has_grey": False,
    "colours": [[0.4, 0.19, 0.01], [0.78, 0.38, 0.27]],
}


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    path = tmp_path_factory.mktemp("admission") / "image.npy"

    def measure_pixels(pixels, kind="fundus"):
        np.save(path, pixels)
        return examine([path], kind_named(kind)).measurements

    return measure_pixels


def trained_on(measurements, size=(224, 224), has_detector=True):
    return Admission(size, json.loads(json.dumps(describe(measurements, has_detector))))


@pytest.fixture(scope="module")
def models(measure):
    measurements = [measure(retina(seed)) for seed in range(8)]
    stored = {"format 4": trained_on(measurements, has_detector=False), "format 3": Admission((224, 224), STORED)}
    return {"new": trained_on(measurements), **stored}


@pytest.fixture(params=["new", "format 4", "format 3"])
def model(request, models):
    return models[request.param]


def test_a_retina_passes_with_disease_in_a_surround_and_in_12_bits(model, measure):
    images = [
        retina(20),
        retina(21, lesions=True),
        SURROUNDS["grey page"](retina(22)),
        retina(23).astype(np.uint16) * 16,
    ]
    assert [str(model.judge(measure(pixels))) for pixels in images] == ["ok"] * 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("blurred", "blurred"),
        ("nearly black", "dark"),
        ("overexposed", "overexposed"),
        ("hazy", "hazy"),
        ("covered", "covered"),
    ],
)
def test_a_spoiled_retina_is_ungradable_for_its_reason(fault, reason, model, measure):
    status, found = model.judge(measure(FAULTS[fault](retina(30))))
    assert status == "ungradable" and reason in found


def noisy(pixels, level=1.5):
    return ((pixels + np.random.default_rng(0).normal(0, level, pixels.shape)) * DISC).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda pixels: noisy(0.1 * pixels + 0.9 * np.array([170, 85, 40])),
        lambda pixels: noisy(gaussian_filter(pixels, (5, 5, 0)), 2),
        lambda pixels: noisy(0.06 * pixels + 18, 2),
        lambda pixels: noisy(pixels * np.where(np.arange(256) < 165, 0.12, 1)[:, None, None]),
        lambda pixels: noisy(np.where(np.arange(256)[:, None, None] < 165, [205, 140, 110], pixels), 2),
        lambda pixels: uniform_filter1d(pixels, 25, axis=1),
    ],
    ids=["haze", "blur", "dark", "shadow", "eyelid", "movement"],
)
def test_a_sensors_noise_is_not_taken_for_detail(spoil, model, measure):
    assert model.judge(measure(spoil(retina(30)))).status == "ungradable"


def letter():
    page = Image.new("RGB", (256, 330), (250, 248, 240))
    ImageDraw.Draw(page).multiline_text((20, 20), "Dear colleague, this is a synthetic letter.\n" * 18, fill="black")
    return np.asarray(page)


def portrait():
    return np.asarray(Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))


def skin(hairs):
    texture = 1 + 0.15 * gaussian_filter(np.random.default_rng(0).normal(size=(256, 256)), 1.5)
    image = Image.fromarray((texture[..., None] * [205, 130, 100]).astype(np.uint8))
    for shift in range(-200, 200, 400 // hairs) if hairs else ():
        ImageDraw.Draw(image).arc((shift, -60, shift + 420, 330), 90, 270, fill=(70, 45, 35), width=2)
    return np.asarray(image) * DISC


def test_what_is_not_the_models_kind_of_image_is_refused(model, measure):
    images = {
        "portrait": portrait(),
        "letter": letter(),
        "noise": np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8),
        "grey": retina()[..., 1],
        "grey as RGB": retina()[..., [1, 1, 1]],
        "blank": np.zeros((256, 256, 3), np.uint8),
        "thumbnail": np.asarray(Image.fromarray(retina()).resize((100, 100))),
        "both eyes": np.pad(
            np.hstack([retina(1), np.zeros((256, 9, 3), np.uint8), retina(2)]), ((9, 9), (9, 9), (0, 0))
        ),
    }
    assert {name: model.judge(measure(pixels)).status for name, pixels in images.items()} == dict.fromkeys(
        images, "refused"
    )


@pytest.mark.parametrize("name", ["format 4", "format 3"])
def test_a_stored_model_still_withholds_a_reddish_round_image_of_something_else(name, models, measure):
    model = models[name]
    scenes = [
        np.asarray(Image.fromarray(pixels).resize((256, 256))) for pixels in (portrait(), *load_sample_images().images)
    ]
    tinted = [
        ((0.5 + scene.mean(axis=-1, keepdims=True) / 400) * [190, 95, 45] * DISC).astype(np.uint8) for scene in scenes
    ]
    assert "ok" not in [model.judge(measure(pixels)).status for pixels in (*tinted, skin(0), skin(8))]


@pytest.mark.parametrize(
    "kind",
    [
        lambda seed: retina(seed, whole_frame=True)[..., 1],
        lambda seed: np.asarray(Image.fromarray(retina(seed, colours=(110, 130, 4))).resize((420, 220))),
    ],
    ids=["SLO", "wide-field"],
)
def test_each_kind_passes_for_a_model_trained_on_it(kind, measure):
    model = trained_on([measure(kind(seed)) for seed in range(8)])
    assert [str(model.judge(measure(kind(seed)))) for seed in (20, 21)] == ["ok"] * 2
    assert model.judge(measure(gaussian_filter(kind(20), 6, axes=(0, 1)))).status == "ungradable"
    assert model.judge(measure(FAULTS["blurred"](retina()))).status != "ok"


def scarred(seed):
    """Laser scars all over, which hide the vessels from their measure."""
    spots = gaussian_filter(np.random.default_rng(seed).normal(size=(256, 256)), 1.2)[..., None]
    return (retina(seed) * (1 + 0.9 * spots)).clip(0, 255).astype(np.uint8)


def banded(seed):
    """The bright fibrous bands of proliferative disease, which outnumber the vessels."""
    image = Image.fromarray(retina(seed))
    for shift in range(0, 130, 10):
        ImageDraw.Draw(image).arc((50 + shift, 50, 150 + shift, 200), 100, 260, fill=(240, 200, 130), width=3)
    return np.asarray(image)


def test_disease_and_sharpness_withhold_no_result(models, measure):
    fine = 1 + 0.25 * np.random.default_rng(0).normal(size=(256, 256, 1))
    images = [scarred(40), banded(41), (retina(42) * fine).clip(0, 255).astype(np.uint8)]
    assert [str(models["new"].judge(measure(pixels))) for pixels in images] == ["ok"] * 3
    assert "ok" not in [models["format 4"].judge(measure(pixels)).status for pixels in images]


def test_a_dim_field_with_reflections_and_no_retina_is_ungradable(models, measure):
    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[:256, :256]
    glow = 1 + np.exp(-((rows - 100) ** 2 + (columns - 150) ** 2) / 2000)[..., None]
    mottle = 1 + 0.2 * gaussian_filter(rng.normal(size=(256, 256)), 1.3)[..., None] * [0.4, 1, 1]
    image = Image.fromarray((glow * mottle * [28, 16, 9] * DISC).round().astype(np.uint8))
    ImageDraw.Draw(image).arc((60, 60, 200, 200), 0, 20, fill=(60, 60, 50), width=3)
    assert (
        str(models["new"].judge(measurements := measure(np.asarray(image))))
        == "ungradable: it shows no retinal vessels"
    )
    assert models["format 4"].judge(measurements).status == "ok"


def test_a_glow_behind_a_cataract_is_ungradable_however_noisy_the_sensor(models, measure):
    rows, columns = np.mgrid[:256, :256]
    glow = 1 + np.exp(-((rows - 128) ** 2 + (columns - 190) ** 2) / 300)[..., None]
    shading = 1 + 1.5 * gaussian_filter(np.random.default_rng(1).normal(size=(256, 256)), 3)[..., None]
    verdict = models["new"].judge(measure(noisy(glow * shading * [90, 35, 10], 8)))
    assert str(verdict) == "ungradable: it shows no retinal vessels"


def test_a_handheld_cameras_flare_is_ungradable(models, measure):
    rows, columns = np.mgrid[:256, :256]
    flare = np.clip((np.hypot(rows - 60, columns - 128) - 105) / 15, 0, 1)[..., None] * (rows > 110)[..., None]
    pixels = ((retina(43, colours=(130, 60, 5)) * (1 - flare) + flare * [140, 150, 195]) * DISC).astype(np.uint8)
    assert str(models["new"].judge(measure(pixels))) == "ungradable: a flare or a reflection covers much of it"


def test_one_stray_training_image_widens_nothing_and_a_small_site_does(measure):
    colour, grey = measure(retina()), measure(retina()[..., 1])
    assert [trained_on([colour] * 2000 + [grey] * count).judge(grey).status for count in (1, 20)] == ["refused", "ok"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "OT"}, "ok"),
        ({"SOPClassUID": uid.VLPhotographicImageStorage, "Modality": "XC", "BodyPartExamined": "EYE"}, "ok"),
        ({"SOPClassUID": uid.VLPhotographicImageStorage, "BodyPartExamined": "SKIN"}, "refused: its Body Part"),
        ({"SOPClassUID": uid.CTImageStorage, "Modality": "CT"}, "refused: wrong modality"),
        ({"BodyPartExamined": "CORNEA"}, "refused: it shows the front"),
        ({"AnatomicRegionSequence": code("41296002", "SCT", "Iris")}, "refused: it shows the front"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "", "FA"]}, "refused: it is an angiogram"),
        ({"ContrastBolusAgent": "Fluorescein"}, "refused: it is an angiogram"),
        ({"ProtocolName": "Colour + FA"}, "ok"),
        ({"HorizontalFieldOfView": 45.0}, "ok"),
        ({"HorizontalFieldOfView": 133.0}, "refused: its header says it is a wide-field image"),
        ({"SOPClassUID": uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage}, "refused: its header says"),
    ],
)
def test_the_header_can_refuse_good_pixels(changes, expected, models, tmp_path):
    path = save(ophthalmic(retina(), **changes), tmp_path / "a")
    assert str(models["new"].read([path])[0]).startswith(expected)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"ProtocolName": "FA"}, "refused"),
        ({"ProtocolName": "icga_late"}, "refused"),
        ({"SeriesDescription": "Fluorescein Angiography 30°"}, "refused"),
        ({"ProtocolName": "FAST macula", "SeriesDescription": "Infrared", "StudyDescription": "IR + FA"}, "ok"),
    ],
)
def test_a_grey_image_is_an_angiogram_if_its_series_says_so(changes, status, measure, tmp_path):
    grey = retina(whole_frame=True)[..., 1]
    measurements = examine([save(ophthalmic(grey, **changes), tmp_path / "a")], kind_named("fundus")).measurements
    assert trained_on([measure(grey)]).judge(measurements).status == status
    assert trained_on([measurements]).judge(measurements).status == "ok"


def test_a_model_of_wide_fields_takes_those_alone_and_a_stored_one_takes_both(models, tmp_path):
    paths = [save(ophthalmic(retina(), HorizontalFieldOfView=angle), tmp_path / str(angle)) for angle in (200.0, 45.0)]
    measurements = [examine([path], kind_named("fundus")).measurements for path in paths]
    assert [trained_on(measurements[:1]).judge(image).status for image in measurements] == ["ok", "refused"]
    assert [models["format 4"].judge(image).status for image in measurements] == ["ok", "ok"]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_volume_needs_signal_and_the_geometry_of_training(is_stored, measure):
    shape = (22, 64, 64)
    model = trained_on([measure(volume(seed, shape), "oct_volume") for seed in range(4)], (32, 32, 32))
    if is_stored:
        del model.appearance["quartiles"]
    scan, noise = volume(9, shape), np.random.default_rng(0).integers(0, 40, shape, np.uint8)
    cases = [
        (scan, "ok"),
        (volume(9, (40, 128, 100)), "ok"),
        (scan.T, "refused: its axes"),
        (scan[:2], "refused: it has 2 B-scans"),
        (np.concatenate([scan, scan]), "refused: it has 44 B-scans"),
        (scan[:8, ::2], "refused: its size"),
        (noise, "ungradable: it holds noise"),
        (np.concatenate([scan[:7], noise[7:]]), "ungradable: much of it"),
        (gaussian_filter(noise * 1.0, 1), "refused: it shows no retinal layers"),
        *([] if is_stored else [(scan.transpose(0, 2, 1), "refused: its axes")]),
    ]
    assert [str(model.judge(measure(pixels, "oct_volume")))[: len(text)] for pixels, text in cases] == [
        text for _, text in cases
    ]


def test_real_images_pass_and_their_spoiled_copies_do_not(real_data, measure):
    rows = pd.read_csv(real_data / "sites.csv").query("split == 'val'").groupby("site").sample(30, random_state=0)
    measurements = [examine([real_data / name], kind_named("fundus")).measurements for name in rows["image"]]
    model = trained_on(measurements)
    assert np.mean([model.judge(own).status == "ok" for own in measurements]) >= 0.93
    photographs = [np.asarray(Image.open(real_data / name)) for name in rows["image"][::9]]
    for spoil in FAULTS.values():
        assert np.mean([model.judge(measure(spoil(pixels))).status == "ungradable" for pixels in photographs]) >= 0.9
    slo = [examine([path], kind_named("fundus")).measurements for path in (real_data / "dicom").iterdir()]
    for own in (trained_on(slo), Admission((224, 224), STORED | {"has_grey": True, "colours": None})):
        assert [str(own.judge(image)) for image in slo] == ["ok"] * 2
    scans = [
        examine([path], kind_named("oct_volume")).measurements
        for path in sorted((real_data / "oct_onh" / "volumes").iterdir())[::8]
    ]
    assert {trained_on(scans[::2], (32, 64, 64)).judge(scan).status for scan in scans} == {"ok"}


def test_proliferative_disease_is_not_taken_for_poor_quality(models, real_data):
    rows = pd.read_csv(real_data / "sites.csv").query("grade == 4")
    measurements = [examine([real_data / name], kind_named("fundus")).measurements for name in rows["image"]]
    for model in (trained_on(measurements[::10]), models["format 3"]):
        assert np.mean([model.judge(image).status == "ok" for image in measurements]) >= 0.97


def test_real_photographs_that_were_once_misjudged(real_data):
    if not (cases := real_data.with_name("cases")).is_dir():
        pytest.skip("The real cases are absent: they belong beside the real data.")
    rows = pd.read_csv(real_data / "sites.csv").query("split == 'train'").sample(20, random_state=0)
    model = trained_on([examine([real_data / name], kind_named("fundus")).measurements for name in rows["image"]])
    found = {path.stem: model.read([path])[0].status for path in (cases / "photos").iterdir()}
    ungradable = {"handheld_flare", "no_retina_visible_1", "no_retina_visible_2"}
    assert found == {name: "ungradable" if name in ungradable else "ok" for name in {*found, *ungradable}}
    assert "angiogram" in model.read([cases / "dicom" / "angiogram_by_protocol.dcm"])[0].reason
