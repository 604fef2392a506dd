import json
import re
import runpy
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from conftest import ROOT, config
from monai.bundle import run
from PIL import Image
from test_tasks import labelled

import fas_monai
from fas_monai.workflows.study.grid import Grid
from fas_monai.workflows.study.spec import Study

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_examples_of_the_api_page_run_and_use_every_public_name(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["evaluator"].state.metrics["es_auc"] == pytest.approx(names["metric"].aggregate())
    assert names["metric"].aggregate() > 0.9
    assert (tmp_path / "audit" / "report.html").exists() and (tmp_path / "comparison" / "report.html").exists()
    assert set(fas_monai.__all__) - set(names) == {"InputError"}


def test_the_reference_is_that_of_todays_docstrings():
    script = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["build"]()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_readmes_lines_add_fas_to_a_script():
    torch.manual_seed(0)
    x, network = torch.randn(64, 2), torch.nn.Linear(2, 1)
    items = [{"image": row, "label": (row[:1] > 0).float(), "sex": "FM"[i % 2]} for i, row in enumerate(x)]
    script = {"torch": torch, "items": items, "network": network, "optimizer": torch.optim.SGD(network.parameters(), 1)}
    exec(blocks(ROOT / "README.md", "python")[0], script)
    assert script["fas"].visited.all()
    assert fas_monai.compute_es_auc(network(x), x[:, 0] > 0, [item["sex"] for item in items]) > 0.9


def test_the_study_of_the_guide_makes_a_grid(pictures, tmp_path):
    pd.read_csv(pictures).assign(age=range(120)).to_csv(tmp_path / "data.csv", index=False)
    study = yaml.safe_load(blocks(ROOT / "docs" / "study.md", "yaml")[0]) | {"seeds": [0]}
    study["settings"]["dataset_dir"] = str(pictures.parent)
    assert len(Grid(Study.model_validate(study), tmp_path, tmp_path).trials) == 2 * 4 * 2 * 2 * 3


# These need a network, another program or much time. The other tests of the suite run ours.
ELSEWHERE = ("pip ", "make ", "storescu ", "monai-deploy ", "torchrun ", "fas-monai deploy", "fas-monai study")
ELSEWHERE += ("fas-monai manifest", "python -m monai.bundle run --config_file bundles/oct_densenet_fas")


def run_commands(pages, tiny, command):
    """As typed, but with a tiny network, and each once."""
    text = re.sub(r"(?s)```.*?```| \\\n +", " ", "".join(page.read_text(encoding="utf-8") for page in pages))
    lines = [line for line in re.findall(r"(?m)^    ([a-z-]+\d? .*)", text) if not line.startswith(ELSEWHERE)]
    small = {key: value for key, value in tiny.items() if key not in ("manifest", "attribute", "finding")}
    for words in dict.fromkeys(tuple(shlex.split(line)) for line in lines):
        flags = {key[2:]: value for key, value in pairwise(words) if key.startswith("--")}
        if words[0] == "fas-monai":
            shutil.rmtree(flags["out"], ignore_errors=True)
            command(*words[1:])
        else:
            flags = {key: int(value) if value.isdigit() else value for key, value in flags.items()}
            run(**flags | (small if flags["config_file"].endswith("train.json") else {}))


def test_the_commands_of_the_guides_run_in_an_empty_folder(tiny, predictions, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "bundles", "bundles")
    rows, images = pd.read_csv(tiny["manifest"], dtype=str), Path("images")
    images.mkdir()
    for name in rows["image"]:
        shutil.copy(tiny["manifest"].parent / name, images)
    for name in ("data.csv", "site.csv"):
        rows.assign(image="images/" + rows["image"]).to_csv(name, index=False)
    for name in ("predictions.csv", "plain.csv", "fas.csv"):
        predictions[:200].rename(columns={"id": "image", "score": "probability"}).to_csv(name, index=False)
    pages = [ROOT / "README.md", *(ROOT / "docs" / f"{n}.md" for n in ("data", "bundles", "audit", "study", "deploy"))]
    run_commands(pages, tiny, command)
    made = ["audit/report.html", "comparison/report.html", "site/report.html", "scores.csv", "model/models/model.ts"]
    assert [name for name in made if not Path(name).exists()] == []


@pytest.mark.slow
def test_the_tutorial_leads_from_a_folder_of_images_to_an_export(tiny, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, rows = ROOT / "docs" / "tutorial.md", pd.read_csv(tiny["manifest"], dtype={"patient": str})
    rows["grade"] = np.where(rows["label"], 2 + rows.index % 3, rows.index % 2)
    for row in rows.itertuples():
        folder = Path("clinic" if row.split == "test" else f"photos/{row.grade}")
        folder.mkdir(parents=True, exist_ok=True)
        rows.loc[row.Index, "image"] = name = f"{folder}/{row.patient}_{('left', 'right')[row.Index % 2]}.jpg"
        Image.fromarray(np.load(tiny["manifest"].parent / row.image)).save(name, quality=95)
    rows[["patient", "sex"]].drop_duplicates().to_csv("patients.csv", index=False)
    site = rows.query("split == 'test'")[["image", "grade", "patient", "sex"]]
    site.to_csv("site.csv", index=False)

    exec(blocks(page, "python")[0], {})
    run_commands([page], tiny, command)

    assert blocks(page, "text")[0].splitlines()[0] == Path("data.csv").read_text().splitlines()[0]
    plain, fas = (pd.read_csv(f"runs/{method}/split.csv") for method in ("plain", "fas"))
    assert plain.equals(fas) and len(fas) == 96 and fas.groupby("patient")["split"].nunique().max() == 1
    assert pd.read_csv("site/predictions.csv")["image"].tolist() == site["image"].tolist()
    assert Path("comparison/report.html").exists() and Path("site/report.html").exists()
    assert "dr-screening 1.0.0: diabetic retinopathy of grade 2, 3 or 4" in Path("model/docs/README.md").read_text()


@pytest.mark.slow
def test_the_commands_on_tasks_and_folds_run(tiny, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "bundles", "bundles")
    labelled(tiny["manifest"], Path("graded.csv"))
    run_commands([ROOT / "docs" / "tasks.md"], tiny | {"epochs": 1}, command)
    assert "predicted_grade" in pd.read_csv("runs/grades/predictions.csv")
    assert len(pd.read_csv("runs/folds/predictions.csv")) == 120


def test_every_flag_on_the_bundles_page_is_a_key_of_a_config():
    keys = {key for name in ("train", "evaluate", "inference") for key in read_config(name)}
    flags = set(re.findall(r"--([a-z]\w+)", (ROOT / "docs" / "bundles.md").read_text(encoding="utf-8")))
    assert flags - keys == {"config_file", "out", "tracking", "use_trace"}


def read_config(name):
    return json.loads(Path(config("fundus_resnet_fas", name)).read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
