"""Finds fonts for text in any script."""

import logging
import shutil
import subprocess
import unicodedata
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
from fontTools.ttLib import TTFont

logger = logging.getLogger(__name__)


class Font(NamedTuple):
    """A file may be a collection of fonts, of which this is the one with `number`."""

    path: Path
    number: int = 0


# It has Latin, Greek, Cyrillic, Arabic, Hebrew, Armenian and Georgian, and comes with matplotlib.
DEJAVU = Font(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@cache
def _characters(font: Font) -> frozenset[int]:
    with TTFont(font.path, fontNumber=font.number, lazy=True) as file:
        return frozenset(file.getBestCmap() or ())


@cache
def _installed_font(character: str) -> Font | None:
    """Fontconfig names its best match even if that lacks the character."""
    if not shutil.which("fc-match"):
        return None
    pattern = f"sans-serif:scalable=true:color=false:charset={ord(character):x}"
    found = subprocess.run(["fc-match", "--format", "%{index} %{file}", pattern], capture_output=True, text=True)
    index, _, name = found.stdout.partition(" ")
    if not name.lower().endswith((".ttf", ".otf", ".ttc")):
        return None
    font = Font(Path(name), int(index) % 2**16)  # The higher bits name an instance of a variable font.
    return font if ord(character) in _characters(font) else None


def printable(text: str) -> tuple[str, list[Font]]:
    """The text, with its code point in place of a character that no font has, and the fonts that it needs."""
    fonts, parts = [DEJAVU], []
    for character in unicodedata.normalize("NFC", text):
        if any(ord(character) in _characters(font) for font in fonts):
            parts.append(character)
        elif font := _installed_font(character):
            fonts.append(font)
            parts.append(character)
        else:
            _warn_of_missing_font()
            parts.append(f"[U+{ord(character):04X}]")
    return "".join(parts), fonts


@cache
def _warn_of_missing_font() -> None:
    logger.warning("A PDF shows code points for letters that no font has. Install fontconfig and the Noto fonts.")
