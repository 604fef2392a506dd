"""What a run tells of its data before it trains: the check for leakage, and the contact sheet."""

import base64
import io
import json
import re
import stat

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from conftest import run_config
from PIL import Image
from scipy.stats import spearmanr
from test_export import contents

from fas_monai.images.transforms import LoadImageFiled, PrepareRetinad
from fas_monai.runs import RunFolder

SHEET = "contact_sheet.html"


def sections(run):
    """Each heading's tiles, as their pixels by their captions."""

    def pixels(image):
        return image and np.asarray(Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))))

    page = BeautifulSoup((run / SHEET).read_text(encoding="utf-8"), "html.parser")
    return {
        heading.text: {tile.figcaption.text: pixels(tile.img) for tile in heading.find_next_sibling()("figure")}
        for heading in page("h3")
    }


def stopped_before_training(monkeypatch, *bundle, **flags):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("monai.engines.SupervisedTrainer.run", stop)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run_config("train", *bundle, **flags | {"report": True})
    monkeypatch.undo()
    return flags["output_dir"]


@pytest.fixture(scope="module")
def rows(pictures):
    return pd.read_csv(pictures, dtype={"patient": str})


def test_the_sheet_shows_training_images_by_class_as_the_network_gets_them(trained, pictures, rows):
    load, prepare = LoadImageFiled("image", 2), PrepareRetinad("image", (32, 32), "contrast")
    sheet = sections(trained)
    for label, heading in (
        (1, "Positive for diabetic retinopathy: label = 1 (12 of 36 shown)"),
        (0, "Negative: label = 0 (12 of 36 shown)"),
    ):
        for caption, pixels in sheet[heading].items():
            name, number = re.fullmatch(r"(\S+), row (\d+)", caption).groups()
            assert rows.loc[int(number) - 2, ["image", "label", "split"]].tolist() == [name, label, "train"]
            prepared = prepare(load({"image": pictures.parent / name}))["image"].movedim(0, -1)
            assert spearmanr(pixels.ravel(), prepared.ravel()).statistic > 0.99
    assert stat.S_IMODE((trained / SHEET).stat().st_mode) == 0o600


def test_the_report_names_the_sheet_and_no_export_takes_either(trained, exported, command, tmp_path):
    command("audit", trained, "--out", tmp_path, "--replicates", 50)
    for report in (trained / "report.html", tmp_path / "report.html"):
        page = report.read_text(encoding="utf-8")
        assert "What predicts the label without the image" in page and SHEET in page and "data:image/png" not in page
    assert not any(b"data:image/png;base64,iVBOR" in content for content in contents(exported))
    assert "leakage" not in json.loads((exported / "run.json").read_text(encoding="utf-8"))


def test_a_frozen_run_warns_and_shows_what_it_withheld_before_its_first_step(
    tiny, pictures, rows, tmp_path, monkeypatch, capsys
):
    rows = rows.assign(image=[str(pictures.parent / name) for name in rows["image"]])
    is_test = rows["split"] == "test"
    rows["patient"] = rows["label"].astype(str) + rows["patient"]
    rows["only_in_test"] = rows["label"].where(is_test, 2)
    np.save(blank := tmp_path / "<b>blank.npy", np.full((64, 64, 3), 200, np.uint8))
    (broken := tmp_path / "broken.png").write_bytes(b"no picture")
    rows.loc[rows.index[is_test][:2], "image"] = str(blank), str(broken)
    rows.to_csv(tmp_path / "data.csv", index=False)
    flags = tiny | {"manifest": tmp_path / "data.csv", "frozen": True, "output_dir": tmp_path / "run"}
    run, log = stopped_before_training(monkeypatch, **flags), capsys.readouterr().out
    assert "WARNING The label can be predicted without the image, from the order of the patient ids" in log
    leakage = RunFolder(run).read_record().leakage
    assert str(run / SHEET) in log and leakage.images == (~is_test).sum() and "only_in_test" not in str(leakage)
    positive, _, *withheld = sections(run).items()
    assert {pixels.shape for pixels in positive[1].values()} == {(32, 32, 3)}
    tiles = {caption.partition(",")[0]: (reason, pixels) for reason, of in withheld for caption, pixels in of.items()}
    assert tiles.keys() == {blank.name, broken.name} and tiles[broken.name][1] is None
    reason, pixels = tiles[blank.name]
    assert "the image is blank" in reason and pixels.shape == (64, 64, 3) and abs(pixels.mean() - 200) < 2


def test_volumes_show_three_slices(volumes, tmp_path, monkeypatch):
    flags = {"manifest": volumes, "attribute": "group", "backbone": "resnet10t", "pretrained": False, "amp": False}
    run = stopped_before_training(monkeypatch, "oct_resnet_fas", output_dir=tmp_path, **flags)
    *_, height, width = RunFolder(run).read_record().input_shape
    assert [[pixels.shape for pixels in tiles.values()] for tiles in sections(run).values()] == [
        [(height, 3 * width)] * 4
    ] * 2


def test_the_sheet_changes_no_result_and_goes_with_its_run(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("fas_monai.training.finishing.Finishing._report", lambda *_: None)
    run_config("train", output_dir=tmp_path, **tiny | {"report": True, "epochs": 1})
    predictions, had_sheet = (tmp_path / "predictions.csv").read_text(), (tmp_path / SHEET).exists()
    run_config("train", output_dir=tmp_path, overwrite=True, **tiny | {"epochs": 1})
    assert had_sheet and not (tmp_path / SHEET).exists() and (tmp_path / "predictions.csv").read_text() == predictions
