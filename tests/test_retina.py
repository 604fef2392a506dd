import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from retinas import as_image, retina
from scipy import ndimage

from benchmarks.spoiled_images import SURROUNDS
from fas_monai.images.decode import decode
from fas_monai.images.retina import find_retina
from fas_monai.images.transforms.fundus import prepare_fundus


def prepared(pixels):
    return prepare_fundus(torch.from_numpy(as_image(pixels)), (96, 96))


@pytest.mark.parametrize("rows", [slice(None), slice(25, -25)], ids=["round", "cut"])
@pytest.mark.parametrize("surround", SURROUNDS)
def test_a_surround_changes_nothing(surround, rows):
    torch.testing.assert_close(prepared(SURROUNDS[surround](retina()[rows])), prepared(retina()[rows]))


@settings(max_examples=15)
@example((20, 20, 20), (9, 9, 9, 9))
@given(st.tuples(*[st.integers(0, 255)] * 3), st.tuples(*[st.integers(0, 90)] * 4))
def test_a_page_of_any_colour_and_margins_changes_nothing(colour, margins):
    pixels = ndimage.gaussian_filter(retina(side=128), (1, 1, 0))  # A soft rim, whose end depends on the level.
    page = np.stack(
        [np.pad(pixels[..., i], (margins[:2], margins[2:]), constant_values=colour[i]) for i in range(3)], -1
    )
    torch.testing.assert_close(prepared(page), prepared(pixels))


def test_a_compressed_page_gives_nearly_the_same_input():
    Image.fromarray(SURROUNDS["orange page"](retina())).save(stream := io.BytesIO(), "JPEG", quality=92)
    pair = torch.stack([prepared(np.asarray(Image.open(stream))), prepared(retina())])
    assert torch.corrcoef(pair.flatten(1))[0, 1] > 0.9


def test_print_that_touches_the_field_does_not_widen_the_crop():
    page = Image.fromarray(np.pad(retina(), ((0, 0), (0, 60), (0, 0))))
    ImageDraw.Draw(page).rectangle((253, 124, 270, 130), fill="white")
    assert torch.corrcoef(torch.stack([prepared(np.asarray(page)), prepared(retina())]).flatten(1))[0, 1] > 0.999


def test_a_square_slo_image_is_taken_off_its_page():
    slo = retina(whole_frame=True)[..., 1]
    torch.testing.assert_close(prepared(np.pad(slo, ((30, 80), (50, 10)), constant_values=200)), prepared(slo))


def test_a_montage_of_two_fields_stays_whole():
    montage = np.maximum(np.pad(retina(), ((0, 40), (0, 110), (0, 0))), np.pad(retina(1), ((40, 0), (110, 0), (0, 0))))
    assert np.array_equal(find_retina(as_image(montage)).mask, montage.max(axis=-1) > 0)


def test_ordinary_photographs_keep_the_mask_that_stored_models_were_trained_with(real_data):
    for name in pd.read_csv(real_data / "sites.csv").groupby("site").sample(25, random_state=0)["image"]:
        image = decode(real_data / name, 2)
        bright, step = image.max(axis=0), len(image[0]) // 128
        corner = float(torch.tensor(bright[[0, 0, -1, -1], [0, -1, 0, -1]]).median())
        if corner > 0.15:  # A few of ODIR-5K's images have a white frame.
            continue
        regions, _ = ndimage.label(bright > 0.05 * float(np.quantile(bright[::step, ::step], 0.99)) + corner)
        largest = ndimage.binary_fill_holes(regions == np.bincount(regions[regions > 0]).argmax())
        assert np.array_equal(find_retina(image).mask, largest), name
    assert not any(find_retina(decode(path, 2)).reframed for path in (real_data / "dicom").iterdir())
