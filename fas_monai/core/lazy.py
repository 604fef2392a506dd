"""A package's names, imported on first use, so that an audit never loads torch."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any


def lazy_names(package: str, sources: Mapping[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. `sources` has where each name is defined, as "module:name" or as a module."""

    def find(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve_name(sources[name])

    return find
