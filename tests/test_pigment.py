"""The pigment score, its thirds, and the report that shows them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.color import rgb2lab

from fas_monai.images.kinds import kind_named
from fas_monai.images.pigment import pigment_score
from fas_monai.tables.pigment import thirds
from tests.conftest import run_config
from tests.retinas import as_image, retina

NAMES = ["1 (least)", "2", "3 (most)"]


@given(st.tuples(st.floats(0.3, 1), st.floats(0.15, 0.6), st.floats(0, 0.5)), st.floats(0.1, 1))
def test_the_score_is_that_of_scikit_images_cielab_at_any_exposure(colour, exposure):
    _, a, b = rgb2lab(np.divide(colour, sum(colour)))
    assert pigment_score(np.multiply(colour, exposure)) == pytest.approx(-a - b, abs=0.11)


def test_a_browner_retina_scores_higher_and_a_grey_one_has_no_score():
    kind = kind_named("fundus")
    orange, dim, brown = (
        kind.pigment(kind.examine(as_image(retina(0, 96, colours=colours))).measurements)
        for colours in ((180, 90, 45), (120, 60, 30), (120, 85, 60))
    )
    assert abs(orange - dim) < 2 and brown > orange + 20
    assert np.isnan(kind.pigment(kind.examine(as_image(retina(0, 96)[..., 1])).measurements))


def test_thirds_are_of_each_sites_patients():
    scores = pd.Series([1, 1, 1, 1, 0, 10, 7, np.nan, np.nan, 101, 102, 103], range(5, 17))
    patients = np.array([*"aaaabbccd", *"abc"])
    expected = [NAMES[0]] * 4 + [NAMES[1]] * 2 + [NAMES[2]] * 2 + ["", *NAMES]
    assert thirds(scores, patients, np.array([*"xxxxxxxxx", *"yyy"])).tolist() == expected


def test_a_run_and_an_evaluation_without_demographics_are_audited_by_thirds(tiny, tmp_path, command):
    rows = []
    for patient in range(36):
        site, green = "ab"[patient % 2], 70 + 40 * (patient % 2) + patient
        Image.fromarray(retina(patient, 96, colours=(190, green, green // 2))).save(tmp_path / f"{patient}.png")
        split = ("train", "val", "test")[patient // 4 % 3]
        rows.append((f"{patient}.png", patient // 2 % 2, patient, site, split))
    manifest = pd.DataFrame(rows, columns=["image", "label", "patient", "Site", "split"])
    manifest.to_csv(tmp_path / "m.csv", index=False)
    flags = {"manifest": tmp_path / "m.csv", "output_dir": tmp_path / "run", "replicates": 50}
    run_config("train", **tiny | flags | {"attribute": None, "method": "plain", "report": True, "epochs": 1})
    run_config("evaluate", **flags)
    assert pd.read_csv(tmp_path / "run/split.csv")["pigment_third"].tolist() == np.repeat(NAMES, 12).tolist()
    run, evaluation = (pd.read_csv(tmp_path / name / "predictions.csv") for name in ("run", "run_eval"))
    assert run["pigment"].tolist() == evaluation["pigment"].tolist() and run["pigment"].nunique() == 12
    command("audit", tmp_path / "run", "--replicates", 50, "--out", tmp_path / "audit")
    for name in ("run", "run_eval", "audit"):
        metrics = pd.read_csv(tmp_path / name / "metrics.csv")
        assert set(metrics[metrics["attribute"] == "pigment_third"]["group"].dropna()) >= set(NAMES)
        assert "and no ethnicity" in (tmp_path / name / "report.html").read_text()
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    assert "pigment" not in (tmp_path / "model/docs/README.md").read_text()  # Its groups have no disclosure check.


def test_pictures_of_one_colour_have_no_thirds(trained):
    assert not {"pigment", "pigment_third"} & set(pd.read_csv(trained / "split.csv"))
