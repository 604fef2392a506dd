"""Recognises what the releases before `core.written` wrote, by its content. It is asked only where there is no record.

The headers here are those of files that users already have, so they never change.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias

from fas_monai.core.files import sha256

Writer: TypeAlias = Literal["report", "run", "phantoms", "evaluation", "inference", "manifest"]

_CELL = "backbone,attribute,fraction,method"
_TESTS = "group,metric,difference,ci_low,ci_high,p_bootstrap,p_seeds,seeds,p_holm,verdict(,view)?"
_COUNTS = "ci_low,ci_high,unit,n,positives,patients"
_REPORT_HEADERS = {
    "metrics.csv": "attribute,group,metric,value,se,ci_low,ci_high,p,n,positives,note",
    "comparison.csv": "attribute,group,metric,difference,ci_low,ci_high,p,p_holm",
    "explanation.csv": "attribute,group,factor,auc,adjusted_auc,ci_low,ci_high,note",
    "causes.csv": "attribute,group,reference,metric,gap,cause,factor,result,closed,ci_low,ci_high,evidence",
    "regrade.csv": "image,patient,attribute,group,label,split,cross_fitted_probability",
    "months.csv": "month,device,visits,images,ungradable_share,referral_rate,retake_rate,"
    "scores_from_reference,features_from_reference,scores_from_start,features_from_start,alerts",
    "alerts.csv": "device,measure,against,since,until,is_current,size,p",
    "audit_over_time.csv": "period,attribute,group,metric,value,ci_low,ci_high,n,positives",
    "models.csv": "model,threshold,first_date,last_date,visits,is_current",
    "results.csv": f"{_CELL},split,group,metric,mean,sd,seeds,settings(,view,{_COUNTS})?",
    "comparisons.csv": f"backbone,attribute,method,{_TESTS}",
    "sample_size.csv": f"{_CELL},{_TESTS}",
    "costs.csv": "backbone,method,parameters,trained_parameters,training_seconds,seconds_per_image",
    "runs.csv": f"{_CELL},settings,seed,run,status,chosen,val_auc,val_es_auc,val_worst_group_auc(,left_out)?",
    "outside.csv": f"backbone,attribute,method,view,left_out,side,metric,mean,sd,seeds,{_COUNTS}",
}
_INFERENCE_HEADER = r'image,((probability|decision|predicted)[^,\n]*,|"[^\n]*?",){2,}status(,note)?'
_MANIFEST_HEADER = (
    "image,label,patient,(sex,age,eye,eye_label(,grade)?(,N,D,G,C,A,H,M,O)?"
    "|split,race,gender,ethnicity,language,maritalstatus(,grade)?(,age)?)"
)
_RUN_FILES = {"models/model.pt", "checkpoint.pt", "checkpoint_rows.pt", "seen_images.txt", "split.csv", "history.csv"}
_RUN_FILES |= {"predictions.csv", "val_predictions.csv", "val_features.npy", "curves.svg", "tensorboard"}
_RUN_FILES_BY_FLAG = {"models/backbone.pt": "frozen", "features.npy": "save_features"}


def _has_header(path: Path, pattern: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.fullmatch(f"({pattern})\n".encode(), file.readline(2**16)))


def _report(folder: Path, name: str) -> bool:
    path, page = folder / name, folder / "report.html"
    if not path.is_file() or path.is_symlink():
        return False
    if name in _REPORT_HEADERS:
        return _has_header(path, f"(view,)?{_REPORT_HEADERS[name]}(,note)?")
    content = path.read_bytes()
    if path == page:
        return b'<meta name="format-version"' in content and b"The analysis used fas_monai" in content
    if path.suffix == ".pdf":  # An editor that keeps the creator appends its changes, with a second end marker.
        return b"/Creator (Drawn by fas_monai)" in content and content.count(b"%%EOF") == 1
    if not (content.startswith(b"<svg") and content.rstrip().endswith(b"</svg>")):
        return False
    # The first release did not sign its plots, but its page holds a copy of each.
    return b"<!-- Drawn by fas_monai -->" in content or (_report(folder, page.name) and content in page.read_bytes())


def _run(folder: Path, name: str) -> bool:
    """The caller has checked that `run.json` is a run's."""
    settings = json.loads((folder / "run.json").read_text(encoding="utf-8"))["settings"]
    if settings.get("folds") and not settings.get("fold"):
        return name == "predictions.csv"
    if name == "before_after/before.csv":
        return _has_header(folder / name, ".*,probability.*")
    return name in _RUN_FILES or bool(settings.get(_RUN_FILES_BY_FLAG.get(name)))


def _phantoms(folder: Path, name: str) -> bool:
    return (path := folder / name).is_file() and b"\nsynthetic_" in path.read_bytes()[:200]


def _evaluation(folder: Path, name: str) -> bool:
    path, digest = folder / name, folder / ".predictions.sha256"
    if digest.exists():
        return path.is_file() and digest.read_text(encoding="ascii") == sha256(path)
    return _report(folder, "report.html") and _has_header(path, ".*,probability")


_RECOGNISERS: dict[Writer, Callable[[Path, str], bool]] = {
    "report": _report,
    "run": _run,
    "phantoms": _phantoms,
    "evaluation": _evaluation,
    "inference": lambda folder, name: _has_header(folder / name, _INFERENCE_HEADER),
    "manifest": lambda folder, name: _has_header(folder / name, _MANIFEST_HEADER),
}


def earlier_release_wrote(writer: Writer, folder: Path, name: str) -> bool:
    return _RECOGNISERS[writer](folder, name)
