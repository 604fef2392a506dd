"""A MONAI Deploy application for ophthalmic DICOM, and its operators. The names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fas_monai.deploy.application import ScreeningApplication
    from fas_monai.deploy.model import ExportedModel
    from fas_monai.deploy.operators import ClassifierOperator, OphthalmicReaderOperator, ReportWriterOperator

__all__ = [
    "ClassifierOperator",
    "ExportedModel",
    "OphthalmicReaderOperator",
    "ReportWriterOperator",
    "ScreeningApplication",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(f"{__name__}.sdk")  # Before MONAI, which imports the SDK too.
    module = {"ExportedModel": "model", "ScreeningApplication": "application"}.get(name, "operators")
    return getattr(import_module(f"{__name__}.{module}"), name)
