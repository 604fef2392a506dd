import json
import re
from pathlib import Path

import pytest
import torch
from conftest import ROOT, config

import fas_monai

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


def test_every_flag_on_the_bundles_page_is_a_key_of_a_config():
    keys = {key for name in ("train", "evaluate", "inference") for key in read_config(name)}
    flags = set(re.findall(r"--([a-z]\w+)", (ROOT / "docs" / "bundles.md").read_text(encoding="utf-8")))
    assert flags - keys == {"config_file", "out"}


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
