"""Tables and images as people save them, and input past the limits, through the commands."""

import io

import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import run_config
from dicom_files import ophthalmic, save
from PIL import Image

from fas_monai import InputError
from fas_monai.tables.text import MAX_ROWS

AUDIT = ["--score", "score", "--label", "label", "--groups", "race", "--patient", "patient", "--replicates", 20]


def text(change=str, encoding="utf-8", **dialect):
    return lambda rows, path: path.write_bytes(change(rows.to_csv(index=False, **dialect)).encode(encoding))


FORMS = {
    "semicolons and decimal commas": text(sep=";", decimal=","),
    "tabs": text(sep="\t"),
    "a byte-order mark and Windows line ends": text(encoding="utf-8-sig", lineterminator="\r\n"),
    "a title and empty rows": text(lambda t: "Our clinic, 2024\n\n" + t.replace("\n", "\n,,,\n\n")),
    "stray spaces": text(lambda t: t.replace(",", " , ")),
    "another letter case": text(lambda t: t.replace("score", "SCORE").replace(",métis,", ", MÉTIS ,", 3)),
    "yes and no": lambda rows, path: text()(rows.assign(label=rows["label"].map({0: "no", 1: "Yes"})), path),
    "1.0": lambda rows, path: text()(rows.astype({"label": float}), path),
    "xlsx": lambda rows, path: rows.to_excel(path, index=False),
    "cp1252": text(encoding="cp1252"),
    "utf-16": text(encoding="utf-16", sep="\t"),
}


@pytest.fixture
def rows(predictions):
    return predictions[:200].replace({"race": {"a": "NA", "b": "None", "c": "métis"}})


@pytest.mark.parametrize("form", FORMS)
def test_a_table_in_any_form_gives_the_clean_result(form, rows, command, tmp_path):
    """`compare` refuses two tables whose ids, labels, groups or patients differ."""
    saved = tmp_path / ("saved.xlsx" if form == "xlsx" else "saved.csv")
    FORMS[form](rows, saved)
    rows.to_excel(tmp_path / "clean.xlsx", index=False)
    command("compare", tmp_path / "clean.xlsx", saved, "--id", "id", *AUDIT, "--known", "NA", "--out", tmp_path / "o")
    found = pd.read_csv(tmp_path / "o" / "comparison.csv", keep_default_na=False)
    assert set(found["group"]) == {"", "NA", "None", "métis"} and not found["difference"].any()
    assert "The two models have the same scores" in (tmp_path / "o" / "report.html").read_text(encoding="utf-8")


def test_ids_007_and_7_are_two_patients(rows, command, tmp_path):
    rows.assign(patient=["007", "7"] * 100).to_csv(tmp_path / "a.csv", index=False)
    rows.assign(patient="7").to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(SystemExit, match="patient"):
        command("compare", tmp_path / "a.csv", tmp_path / "b.csv", "--id", "id", *AUDIT, "--out", tmp_path / "o")


@pytest.mark.parametrize(
    ("flags", "message"), [(["--encoding", "utf-8"], "not utf-8 text"), (["--encoding", "ansii"], "names no")]
)
def test_an_encoding_that_is_named_has_no_fallback(flags, message, rows, command, tmp_path):
    FORMS["cp1252"](rows, tmp_path / "p.csv")
    with pytest.raises(SystemExit, match=message):
        command("audit", tmp_path / "p.csv", *AUDIT, *flags, "--out", tmp_path / "o")


def test_another_encoding_is_read_when_it_is_named(rows, command, tmp_path, capsys):
    text(encoding="cp1251")(rows.replace("métis", "Другая"), tmp_path / "p.csv")
    command("audit", tmp_path / "p.csv", *AUDIT, "--encoding", "cp1251", "--out", tmp_path / "o")
    assert "Другая" in capsys.readouterr().out


@pytest.mark.parametrize("damage", [lambda text: text.encode("utf-16-le"), lambda text: text.encode()[:-1] + b"\0"])
def test_nul_characters_are_refused_and_make_no_group(damage, predictions, command, tmp_path):
    (tmp_path / "p.csv").write_bytes(damage(predictions[["score", "label", "patient", "race"]].to_csv(index=False)))
    with pytest.raises(SystemExit, match="NUL characters"):
        command("audit", tmp_path / "p.csv", *AUDIT, "--out", tmp_path / "o")


@pytest.mark.parametrize("job", ["audit", "train"])
def test_a_pipe_that_lacks_a_letter_stops_nothing(job, predictions, tiny, command, tmp_path, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr("sys.stdout", pipe)
    if job == "audit":
        predictions.replace("b", "Māori").to_csv(tmp_path / "p.csv", index=False)
        command("audit", tmp_path / "p.csv", *AUDIT, "--out", tmp_path / "o")
    else:
        pd.read_csv(tiny["manifest"], dtype=str).replace("minority", "Māori").to_csv(tmp_path / "m.csv", index=False)
        table = {"manifest": tmp_path / "m.csv", "dataset_dir": tiny["manifest"].parent, "report": True}
        run_config("train", output_dir=tmp_path / "o", **tiny | table)
    assert rb"M\u0101ori" in pipe.buffer.getvalue()


def test_a_manifest_from_windows_serves_training_scoring_and_a_study(tiny, command, tmp_path):
    rows = pd.read_csv(tiny["manifest"], dtype=str).replace("minority", "minorité").drop(columns="split")
    rows["image"] = tiny["manifest"].parent.name + "\\" + rows["image"]
    rows.to_csv(tmp_path / "m.csv", index=False, sep=";", encoding="cp1252", lineterminator="\r\n")
    table = {"manifest": str(tmp_path / "m.csv"), "dataset_dir": str(tiny["manifest"].parents[1]), "encoding": "cp1252"}
    run_config("train", output_dir=tmp_path / "run", **tiny | table)
    run_config("evaluate", output_dir=tmp_path / "run", replicates=20, **table)
    run_config("inference", output_dir=tmp_path / "run", **table)
    assert "minorité" in set(pd.read_csv(tmp_path / "run_eval" / "metrics.csv")["group"])
    assert (pd.read_csv(tmp_path / "run_inference.csv")["status"] == "ok").sum() == len(rows)
    study = {"settings": table | {"pretrained": False, "image_size": 32, "epochs": 1}, "backbones": tiny["backbone"]}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(study | {"methods": "fas", "attributes": "group", "umap": False}))
    command("study", tmp_path / "s.yaml", "--out", tmp_path / "study", "--dry_run")


def test_a_picture_gets_one_probability_in_every_format(trained, pictures, tmp_path):
    pixels = np.load(pictures.with_name("synthetic_0001.npy"))[10:40, 7:57].copy()
    pixels[:4, :4] = 255
    picture, turned = Image.fromarray(pixels), Image.Exif()
    turned[0x0112] = 6
    picture.save(tmp_path / "a.png")
    picture.save(tmp_path / "a.tif")
    picture.convert("RGBA").save(tmp_path / "alpha.png")
    picture.rotate(90, expand=True).save(tmp_path / "exif.png", exif=turned)
    np.save(tmp_path / "a.npy", pixels)
    save(ophthalmic(pixels), tmp_path / "IM1")
    run_config("inference", output_dir=trained, dataset_dir=tmp_path, predictions=tmp_path / "p.csv")
    found = pd.read_csv(tmp_path / "p.csv")["probability"]
    assert found.count() == 6 and np.ptp(found) < 1e-5


def test_a_table_past_the_limit_is_refused_unread(command, tmp_path):
    (tmp_path / "p.csv").write_bytes(b"score,label,race,patient\n" + b"\xff\n" * (MAX_ROWS + 100))
    with pytest.raises(SystemExit, match="over the limit of 10,000,000 rows"):
        command("audit", tmp_path / "p.csv", *AUDIT, "--out", tmp_path / "o")


@pytest.mark.parametrize(
    ("bundle", "flags", "message"),
    [
        (
            "fundus_resnet_fas",
            {"attribute": "patient", "patient_column": "patient"},
            "'patient' has 60 groups and the limit is 50. If it holds ids",
        ),
        ("fundus_resnet_fas", {"image_size": 4096}, "less than or equal to 2048"),
        ("oct_resnet_fas", {"image_size": 1024, "manifest": None}, "over the limit of 134,217,728 voxels"),
    ],
)
def test_a_run_past_a_limit_is_refused_before_it_reads_an_image(bundle, flags, message, tiny, tmp_path):
    with pytest.raises(InputError, match=message):
        run_config("train", bundle, output_dir=tmp_path, **tiny | flags | {"cache_dir": None})
    assert not (tmp_path / "cache").exists()


def test_an_image_past_the_limit_is_refused_by_its_header(trained, tmp_path):
    np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (30_000, 30_000))
    header = ophthalmic(np.zeros((8, 8), np.uint8))
    header.Rows = header.Columns = 30_000
    save(header, tmp_path / "IM1")
    with pytest.raises(InputError, match="No image could be scored"):
        run_config("inference", output_dir=trained, dataset_dir=tmp_path, predictions=tmp_path / "p.csv")
    assert pd.read_csv(tmp_path / "p.csv")["status"].str.contains("over the limit").tolist() == [True, True]
