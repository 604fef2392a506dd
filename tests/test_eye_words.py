"""Words for the left and the right eye mean the same in cells, in columns' names and in files' names."""

import pandas as pd
import pytest

from fas_monai import InputError, audit_predictions
from fas_monai.tables.manifest import Layout, Manifest
from fas_monai.tables.reading import Table

WORDS = [("OS", "OD"), ("OI", "OD"), ("OE", "OD"), ("OG", "OD"), ("lt", "rt"), ("LE", "RE"), ("L", "R")]


def by_eye(rows):
    return audit_predictions(rows, score="score", label="label", groups=[], unit="eye", replicates=20).metrics


@pytest.mark.parametrize(("left", "right"), WORDS)
def test_cells_and_file_names(left, right, predictions):
    rows = pd.concat([predictions[:80], predictions[:80].assign(score=0.5)], ignore_index=True).drop(columns="id")
    expected, words = by_eye(rows), rows["eye"].map({"left": left, "right": right})
    assert expected["n"][0] == 80
    pd.testing.assert_frame_equal(by_eye(rows.assign(eye=words.mask(rows.index < 80, rows["eye"]))), expected)
    names = rows["patient"] + "_" + words + "_f_" + rows.index.astype(str)
    pd.testing.assert_frame_equal(by_eye(rows.drop(columns="eye").assign(image=names)), expected)


def test_two_sites_words_for_one_eye_are_one_group(predictions, command, tmp_path):
    words = predictions["eye"].mask(predictions.index < 400, predictions["eye"].map({"left": "OI", "right": "rt"}))
    predictions.assign(eye=words, site=words).to_csv(tmp_path / "p.csv", index=False)
    flags = "--score", "score", "--label", "label", "--groups", "eye,site", "--cross", "false", "--replicates", 20
    command("audit", tmp_path / "p.csv", *flags, "--unit", "eye", "--out", tmp_path / "out")
    groups = pd.read_csv(tmp_path / "out" / "metrics.csv").query("metric == 'auc'").set_index(["attribute", "group"])
    assert groups["n"]["eye"].to_dict() == {"left": 600, "right": 600} and len(groups["n"]["site"]) == 4


def wide_manifest(images, labels, folder):
    columns = {"patient": "1", **dict(zip([*images, *labels], ["a.png", "b.png", "0", "1"], strict=True))}
    layout = Layout(image_column=",".join(images), label_column=",".join(labels))
    return Manifest(Table.from_frame(pd.DataFrame([columns])), layout, folder)


@pytest.mark.parametrize(("left", "right"), WORDS)
@pytest.mark.parametrize("form", ["{}_{}", "{1} {0}", "{}{!s}"])
def test_labels_in_the_other_order_are_refused(left, right, form, tmp_path):
    sides = (left.upper(), right.upper())
    images, labels = ([form.format(kind, side) for side in sides] for kind in ("img", "dr"))
    assert wide_manifest(images, labels, tmp_path).table.column("eye").tolist() == ["left", "right"]
    for swapped in (labels[::-1], [labels[1], "other"]):
        with pytest.raises(InputError, match=f"another order.*'{images[0]}' is the left eye"):
            wide_manifest(images, swapped, tmp_path)


@pytest.mark.parametrize("images", [("oct", "fundus"), ("left", "slo"), ("image1", "image2"), ("od_os", "right")])
def test_columns_that_are_not_eyes_are_refused(images, tmp_path):
    with pytest.raises(InputError, match="names neither eye"):
        wide_manifest(images, ("a", "b"), tmp_path)
