"""The defaults that depend on other flags."""

from types import SimpleNamespace
from typing import Any

from fas_monai.core.flags import Flags, ResolvedPath


class _Situation(Flags):
    manifest: ResolvedPath | None
    backbone: str
    frozen: bool


class Recipe(SimpleNamespace):
    """Has the values of every one of the `cases` that holds, a later one over an earlier.

    A case is `always`, a backbone's name, `frozen`, or `phantoms` for a run without a manifest. The other arguments are
    the flags as they were typed.
    """

    def __init__(self, cases: dict[str, dict[str, Any]], **flags: Any) -> None:
        now = _Situation(**flags)
        holding = {"always", now.backbone, "frozen" * now.frozen, "" if now.manifest else "phantoms"}
        super().__init__(
            **{key: value for name, case in cases.items() if name in holding for key, value in case.items()}
        )
