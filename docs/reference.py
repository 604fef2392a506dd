"""Writes reference.md from the docstrings: python docs/reference.py"""

import inspect
import re
from pathlib import Path

import fas_monai

PAGE = Path(__file__).with_suffix(".md")


def entry(name, value, level):
    target = value.__init__ if inspect.isclass(value) else getattr(value, "fget", value)
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(target).parameters.values() if p.name != "self"
    ]
    call = (
        ""
        if isinstance(value, property)
        else re.sub(r"<function .*? at \w+>", "...", str(inspect.Signature(parameters)))
    )
    text, _, example = inspect.getdoc(value).partition("\nExample:\n")
    text, _, arguments = text.partition("\nArgs:\n")
    parts = [
        f"{'#' * level} {name}",
        call and f"`{name}{call}`",
        text,
        re.sub(r"(?m)^    (\w+):", r"- `\1`:", arguments),
    ]
    return [part.strip() for part in parts if part] + [f"```pycon\n{inspect.cleandoc(example)}\n```"] * bool(example)


def build():
    parts = [
        "# API reference",
        "`python docs/reference.py` writes this page from the docstrings. [Python API](api.md) has examples.",
    ]
    for name in fas_monai.__all__:
        parts += entry(name, value := getattr(fas_monai, name), 2)
        owners = [owner for owner in getattr(value, "__mro__", ()) if owner.__module__.startswith("fas_monai")]
        for key, member in (item for owner in owners for item in vars(owner).items()):
            if (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__ and key[0] != "_":
                parts += entry(f"{name}.{key}", member, 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
