"""The kinds of image. Each file here has one subclass of `base.ImageKind`, and nothing else lists them.

This module is light, so that a record can be read without the image libraries.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from fas_monai.core.errors import InputError, listing

if TYPE_CHECKING:
    from fas_monai.images.kinds.base import ImageKind

KINDS: dict[str, type["ImageKind"]] = {}

# Runs, configs and ledgers of formats 1 to 4 name no kind, since `spatial_dims` implied it.
IMPLIED_KINDS = {2: "fundus", 3: "oct_volume"}


def kind_named(name: str) -> "ImageKind":
    if name not in KINDS:
        for module in iter_modules(__path__):
            import_module(f"{__name__}.{module.name}")
    if name not in KINDS:
        raise InputError(f"There is no kind of image {name!r}. The kinds are {listing(sorted(KINDS))}.")
    return KINDS[name]()


def has_eyes(name: str | None) -> bool:
    """Of the kind that a record names, if it names one. The first kinds are known without the image libraries."""
    return name is None or name in IMPLIED_KINDS.values() or kind_named(name).has_eyes


def kind_of(name: str | None, spatial_dims: int) -> "ImageKind":
    """For a component that a stored config may build without naming its kind."""
    return kind_named(name or IMPLIED_KINDS[spatial_dims])
