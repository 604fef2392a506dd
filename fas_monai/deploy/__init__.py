"""A MONAI Deploy application for ophthalmic DICOM, and its operators. The names load on first use.

    from fas_monai.deploy import ExportedModel, ScreeningApplication

    ScreeningApplication(ExportedModel("model"), "dicom", "results").run()

Import these names before `monai`, and start the process with `ulimit -s 32768`, as the SDK asks. The application joins
three operators. They pass lists of instances, each with `file`, `header`, `eye`, `probability`, `refusal`,
`ungradable` and `notes`.

    Operator                  Arguments                                  In         Out
    OphthalmicReaderOperator  folder, model                                         instances
    ClassifierOperator        model                                      instances  scored
    ReportWriterOperator      folder, model, file_count (the reader's)   scored
"""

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
