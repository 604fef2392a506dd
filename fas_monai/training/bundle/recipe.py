"""The defaults that depend on other flags."""

from types import SimpleNamespace
from typing import Any

from fas_monai.core.flags import Flags, ResolvedPath


class _Situation(Flags):
    manifest: ResolvedPath | None
    backbone: str
    frozen: bool
    volume: str | None = None
    image_kind: str | None = None


class Recipe(SimpleNamespace):
    """Has the values of every one of the `cases` that holds, a later one over an earlier.

    A case is `always`, a backbone's name, `frozen`, a value of `--volume`, a kind of image, or `phantoms` for a run
    without a manifest. Several that must all hold are joined by +. The other arguments are the flags as typed.
    """

    def __init__(self, cases: dict[str, dict[str, Any]], **flags: Any) -> None:
        now = _Situation(**flags)
        holding = {"always", now.backbone, "frozen" * now.frozen, now.volume, now.image_kind}
        holding.add("" if now.manifest else "phantoms")
        chosen = [case for name, case in cases.items() if holding.issuperset(name.split("+"))]
        super().__init__(**{key: value for case in chosen for key, value in case.items()})
