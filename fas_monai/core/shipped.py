"""The bundles that come with the package."""

import json
from pathlib import Path
from typing import Any

from fas_monai.core.errors import InputError, listing

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout beside it.
BUNDLES = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"


def shipped_bundle(name: str) -> Path:
    names = sorted(path.parents[1].name for path in BUNDLES.glob("*/configs/train.json"))
    if name not in names:
        raise InputError(f"There is no bundle {name!r}. The bundles are {listing(names)}.")
    return BUNDLES / name


def shipped_config(bundle: str, name: str) -> dict[str, Any]:
    return json.loads((shipped_bundle(bundle) / "configs" / f"{name}.json").read_text(encoding="utf-8"))
