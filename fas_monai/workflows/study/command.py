"""`fas-monai study`, from the file to the report."""

import logging
from pathlib import Path

import pandas as pd

from fas_monai.audit.folder import check_folder
from fas_monai.core.errors import InputError, require_extra
from fas_monai.core.files import locked
from fas_monai.core.report_files import REPORT
from fas_monai.runs import RunFolder
from fas_monai.workflows.study.gallery import Gallery
from fas_monai.workflows.study.grid import Grid
from fas_monai.workflows.study.launch import devices_for, launch
from fas_monai.workflows.study.options import StudyOptions
from fas_monai.workflows.study.report import STUDY_FILES, write_study
from fas_monai.workflows.study.results import Results
from fas_monai.workflows.study.spec import read_study

logger = logging.getLogger(__name__)


def _listing(grid: Grid) -> str:
    rows, seen = [], set()
    for cell, candidate, seed, left_out, run in grid.trials:
        status = "shared" if run.name in seen else "finished" if run.finished else "to do"
        row = {**cell._asdict(), "settings": candidate, "seed": seed} | ({"left out": left_out} if left_out else {})
        rows.append(row | {"run": run.name, "status": status})
        seen.add(run.name)
    return pd.DataFrame(rows).drop(columns="view").to_string(index=False)


def run_study(file: Path, out: Path, options: StudyOptions) -> None:
    study = read_study(file)
    if study.umap:
        require_extra("study", "The UMAP plot, unless the study says 'umap: false',", "umap")
    grid = Grid(study, options.data or file.parent, out)
    check_folder(out, STUDY_FILES, [file, *(run.settings.manifest for run in grid.runs.values())])
    if RunFolder(out).record.exists():
        raise InputError(f"{out} holds a training run: pass another --out.")
    Gallery(out)  # It refuses a user's file now, and not after the training.
    grid.check_backbones()
    waiting = [run for run in grid.runs.values() if not run.finished]
    if options.dry_run:
        print(_listing(grid))
    print(f"The study has {len(grid.runs):,} runs, and {len(waiting):,} are still to do.", flush=True)
    if options.dry_run:
        return
    with locked(out, f"Another study is running in {out}. Wait, or pass another --out."):
        for data in grid.data.values():
            data.save_splits()
        failures = launch(grid.config_file, waiting, devices_for(waiting, options.workers), out / "logs")
        results = Results(grid, failures)
        if not any(cell.fraction == 1 for cell in results.chosen):
            raise InputError(f"No run on the whole training set finished. The logs are in {out / 'logs'}.")
        if not any(cell.fraction == 1 for cell in results.test):
            raise InputError("The test rows that have a result are all of one class, so no AUC is defined.")
        logger.info("Writing the report.")
        print(f"{write_study(results, out)}\n\nThe report is {out / REPORT}")
    if failures:
        raise InputError(
            f"{len(failures):,} of the runs failed: see {out / 'logs'}. The same command tries them again."
        )
