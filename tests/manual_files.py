"""The files that the manual takes its reader to have. All are synthetic."""

import json
import shutil
from itertools import product

import numpy as np
import pandas as pd
import torch
from conftest import ROOT
from dicom_files import ophthalmic, save
from manual_pages import steps_of
from PIL import Image

from fas_monai.images.kinds import kind_named
from fas_monai.images.phantoms import phantoms

_TRAIN = "python -m monai.bundle run --config_file bundles/fundus_resnet_fas/configs/train.json --manifest data.csv"


def _with_attributes(rows):
    """Each patient has two rows in a row."""
    patient, turn = np.arange(len(rows)) // 2, np.arange(len(rows))
    return rows.assign(
        grade=np.where(rows["label"], 2 + turn % 3, turn % 2),
        oedema=rows["label"] * (patient % 3 > 0),
        eye=np.take(["left", "right"], turn % 2),
        sex=np.take(["F", "M"], patient % 2),
        age=30 + 7 * patient % 50,
        race=np.take(["a", "b", "c"], patient % 3),
        site=np.take(["north", "south"], patient // 2 % 2),
    )


def _write_fundus(folder, pictures):
    (folder / "photos").symlink_to(pictures.parent)
    rows = pd.read_csv(pictures, dtype={"patient": str})
    unseen = pd.read_csv(pictures.with_name("manifest.csv")).query("image not in @rows.image")
    site = unseen.groupby("label").head(24).sort_values("label", kind="stable")[["image", "label"]]
    site["patient"] = [f"local{index // 2}" for index in range(len(site))]
    for name, table in (("data.csv", rows), ("site.csv", site)):
        _with_attributes(table.assign(image=f"{folder}/photos/" + table["image"])).to_csv(folder / name, index=False)

    (folder / "images").mkdir()
    visits = _with_attributes(site[20:28]).assign(date="2024-01-01")
    for index, row in enumerate(visits.itertuples()):
        Image.fromarray(pixels := np.load(pictures.parent / row.image)).save(folder / "images" / f"{row.image}.png")
        header = {"PatientID": row.patient, "StudyInstanceUID": f"1.2.{index // 2 + 1}"}
        save(ophthalmic(pixels, ImageLaterality="LR"[index % 2], **header), folder / "dicom" / f"{index}.dcm")
    visits.drop(columns=["image", "eye"]).drop_duplicates("patient").to_csv(folder / "diagnoses.csv", index=False)


def _write_predictions(folder):
    rng, label = np.random.default_rng(0), np.arange(400) // 2 % 5 // 3
    rows = pd.DataFrame({"image": [f"image{index}" for index in range(400)], "label": label})
    rows = _with_attributes(rows.assign(patient=[f"p{index // 2}" for index in range(400)]))
    for name in ("predictions.csv", "plain.csv", "fas.csv", "reader.csv"):
        probability = 1 / (1 + np.exp(1 - np.where(rows["race"] == "b", 0.5, 2) * label - rng.normal(size=400)))
        rows.assign(probability=probability, decision=(probability > 0.5) * 1).to_csv(folder / name, index=False)


def _write_public_data_sets(folder):
    (odir := folder / "ODIR-5K" / "preprocessed_images").mkdir(parents=True)
    Image.new("RGB", (20, 20)).save(odir / "1_left.jpg")
    row = {"ID": 1, "Patient Age": 50, "Patient Sex": "Male", "D": 1, "labels": "D", "filename": "1_left.jpg"}
    pd.DataFrame([row]).to_csv(odir.with_name("full_df.csv"))
    (fairvision := folder / "FairVision" / "DR" / "Training").mkdir(parents=True)
    np.savez(fairvision / "data_00001.npz", oct_bscans=np.ones((8, 20, 20)), dr_subtype="pdr", race=1)


def _write_stock_bundle(folder):
    from test_overlay import STOCK

    (root := folder / "my_bundle" / "configs").mkdir(parents=True)
    items = [{"image": f"{index}.npy", "label": index % 2, "sex": "FM"[index // 2 % 2]} for index in range(40)]
    for item in items:
        np.save(root / item["image"], np.float32([item["label"], 1]))
    (root / "datalist.json").write_text(json.dumps({"training": items, "validation": items}))
    (root / "train.json").write_text(json.dumps(STOCK | {"dataset_dir": "my_bundle/configs"}))


def own_script():
    """The variables of a training script, to which the README adds its lines."""
    images, network = torch.randn(64, 2), torch.nn.Linear(2, 1)
    items = [{"image": row, "label": (row[:1] > 0).float(), "sex": "FM"[i % 2]} for i, row in enumerate(images)]
    return {"torch": torch, "items": items, "network": network, "optimizer": torch.optim.SGD(network.parameters(), 1)}


class UserFiles:
    """`folder` has the files, and `recipes` the commands that make the others, by the name of their output."""

    def __init__(self, folder, recipes):
        self.folder, self.recipes = folder, recipes
        shutil.copytree(ROOT / "bundles", folder / "bundles")

    @property
    def names(self):
        return [*(path.name for path in self.folder.iterdir()), *self.recipes]


def fundus_files(folder, pictures):
    _write_fundus(folder, pictures)
    _write_predictions(folder)
    _write_public_data_sets(folder)
    _write_stock_bundle(folder)
    recipes = {
        "runs/fas": f"{_TRAIN} --attribute sex --output_dir runs/fas",
        "runs/plain": f"{_TRAIN} --attribute sex --method plain --output_dir runs/plain",
        "model": 'fas-monai export runs/fas --out model --finding "diabetic retinopathy,4855003"',
        "results": "fas-monai deploy model --input dicom --out results",
    }
    return UserFiles(folder, recipes)


def oct_files(folder):
    """B-scans as the tutorial lays them out, and volumes of other B-scans."""
    scans, rows = {0: [], 1: []}, []
    for phantom in phantoms(kind_named("bscan")):
        scans[phantom.label].append(Image.fromarray(phantom.image))
    for site, number, label in product(("north", "south"), range(1, 21), (0, 1)):
        (folder / site).mkdir(exist_ok=True)
        path = folder / site / f"{number:04d}_{('left', 'right')[label]}.jpg"
        scans[label].pop().save(path, quality=95)
        rows.append((path, label, f"{site}-{number:04d}", site))
    pd.DataFrame(rows, columns=["image", "dme", "patient", "site"]).to_csv(folder / "data.csv", index=False)

    (folder / "volumes").mkdir()
    rows = [
        (f"{folder}/volumes/{index}.npy", int(index < 20), f"v{index}", "FM"[index // 2 % 2]) for index in range(32)
    ]
    for path, label, *_ in rows:
        np.save(path, [scans[label].pop() for _ in range(5)])
    volumes = pd.DataFrame(rows, columns=["image", "dme", "patient", "sex"])
    volumes.assign(site="north").to_csv(folder / "volumes.csv", index=False)
    tutorial = (step for step in steps_of("tutorial.md") if step.kind == "command")
    return UserFiles(folder, {step.words[-1]: step.text for step in tutorial if step.words[-1] in ("oct", "runs/fas")})
