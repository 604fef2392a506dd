"""`fas-monai audit` and `fas-monai compare`. Each checks its folder first, since resampling takes a while."""

from pathlib import Path
from typing import Any

from fas_monai.audit.comparison import COMPARISON_FILES, compare_predictions
from fas_monai.audit.folder import check_folder
from fas_monai.audit.single import audit_predictions
from fas_monai.core.report_files import AUDIT_FILES


def save_and_print(result: Any, out: str) -> None:
    """For an audit, a comparison or an explanation."""
    report = result.save(out)
    print(f"{result}\n\nThe report is {report}")


def run_audit(file: str, out: str, flags: dict[str, Any]) -> None:
    check_folder(Path(out).expanduser(), AUDIT_FILES, [file])
    save_and_print(audit_predictions(file, **flags), out)


def run_comparison(file_a: str, file_b: str | None, out: str, flags: dict[str, Any]) -> None:
    check_folder(Path(out).expanduser(), COMPARISON_FILES, [file_a, file_b])
    save_and_print(compare_predictions(file_a, file_b, **flags), out)
