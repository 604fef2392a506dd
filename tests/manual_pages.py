"""The manual's pages, and the steps that each shows."""

import re
import shlex
from typing import NamedTuple

from conftest import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
_BLOCK = re.compile(
    r"^```(?P<language>\w*)\n(?P<fenced>(?s:.*?))^```$|(?<=\n\n)(?P<indented>(?: {4}.*\n)+)", re.MULTILINE
)
_SUFFIXES = {"python": "py", "json": "json", "yaml": "yaml"}


class Step(NamedTuple):
    """A `command`, `python` to run, or a `file` to save under `name`."""

    kind: str
    text: str
    name: str = ""

    @property
    def words(self):
        return shlex.split(self.text, comments=True)


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return [found["fenced"] for found in _BLOCK.finditer(text_of(page)) if found["language"] == language]


def steps_of(page):
    """A block is a file if a later command names a file of its type that the paragraph before the block names too."""
    text, steps = text_of(page), []
    for found in _BLOCK.finditer(text):
        language, body = found["language"], found["indented"] or found["fenced"]
        if language in (None, "bash", "sh", "shell", "console"):
            steps += [Step("command", line.strip()) for line in re.sub(r"\\\n +", "", body).splitlines()]
        elif suffix := _SUFFIXES.get(language):
            paragraph = text[: found.start()].rstrip().rpartition("\n\n")[2]
            names = re.findall(rf"`(?:[\w/]+/)?(\w+\.{suffix})`", paragraph)
            if used := [name for name in names if re.search(rf"(?m)^ {{4}}.*\b{name}", text[found.end() :])]:
                steps.append(Step("file", body, used[-1]))
            elif language == "python":
                steps.append(Step("python", body))
    return steps + [Step("command", inline) for inline in re.findall(r"`(make [^`]+)`", text)]
