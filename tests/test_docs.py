"""The manual's links, flags and generated reference. test_docs_commands.py runs its commands."""

import inspect
import json
import re
import runpy
from pathlib import Path

import pytest
from conftest import ROOT, config
from manual_pages import PAGES, text_of

from fas_monai.cli import COMMANDS, load_command

LINKED = [*PAGES.values(), ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"]


def test_the_reference_is_that_of_todays_docstrings():
    script = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["build"]()


def test_every_flag_that_a_page_on_training_names_exists():
    configs = (Path(config("fundus_resnet_fas", name)) for name in ("train", "evaluate", "inference"))
    keys = {key for path in configs for key in json.loads(path.read_text())}
    ours = {name for command in COMMANDS for name in inspect.signature(load_command(command)).parameters}
    text = " ".join(map(text_of, ("tutorial.md", "data.md", "training.md", "tasks.md", "oct.md")))
    of_other_programs = {"tracking", "shm-size", "standalone", "nnodes", "rdzv_endpoint"}
    assert set(re.findall(r"`--([a-z][\w-]+)", text)) - keys - ours == of_other_programs


def test_no_commands_help_shows_a_markdown_link():
    assert [command for command in COMMANDS if "](" in load_command(command).__doc__] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", LINKED, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text(encoding="utf-8"))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [
        (path, anchor) for path, anchor in targets if not path.exists() or (anchor and anchor not in anchors(path))
    ] == []


def test_the_pages_that_the_code_names_exist():
    files = [path for folder in ("fas_monai", "benchmarks", "studies") for path in (ROOT / folder).rglob("*.*")]
    texts = (path.read_text(encoding="utf-8") for path in files if path.suffix in (".py", ".md", ".html", ".yaml"))
    named = {name for text in texts for name in re.findall(r"\bdocs/([\w-]+\.md)", text)}
    assert named and named - set(PAGES) == set()
