"""The bundles that come with the package."""

from pathlib import Path

from fas_monai.errors import InputError, listing

_PACKAGE = Path(__file__).parent
# A wheel has them inside the package, and a checkout beside it.
BUNDLES = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"


def shipped_bundle(name: str) -> Path:
    names = sorted(path.parents[1].name for path in BUNDLES.glob("*/configs/train.json"))
    if name not in names:
        raise InputError(f"There is no bundle {name!r}. The bundles are {listing(names)}.")
    return BUNDLES / name
