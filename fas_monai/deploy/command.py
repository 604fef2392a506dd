"""`fas-monai deploy`. The application gets a process of its own, since the stack that it needs is set at the start."""

import ctypes
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from fas_monai.core.errors import InputError, require_extra
from fas_monai.deploy.options import DeployOptions
from fas_monai.deploy.schema import SUPERSEDED

_STACK = 32 * 2**20
_PR_SET_PDEATHSIG = 1


def _raise_stack_limit() -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < _STACK:
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK if hard < 0 else min(_STACK, hard), hard))


def start(bundle: Path, out: Path, options: DeployOptions) -> None:
    require_extra("deploy", "fas-monai deploy, which runs on Linux,", "holoscan", "highdicom", "fpdf", "uharfbuzz")
    _raise_stack_limit()
    # The child must run this copy of the package, and nothing from the working directory.
    code = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); from {__name__} import _main; _main()"
    child = [sys.executable, "-P", "-c", code, options.model_dump_json(), str(os.getpid()), str(bundle), str(out)]
    if status := subprocess.run(child, env={"HOLOSCAN_LOG_LEVEL": "OFF", **os.environ}).returncode:
        sys.exit(status if status > 0 else f"Error: the application was stopped by signal {-status}.")


def _run(bundle: Path, out: Path, options: DeployOptions) -> None:
    from fas_monai.deploy import ExportedModel, ScreeningApplication
    from fas_monai.runs.group_thresholds import GROUP_COLUMN, tally

    model = ExportedModel(bundle, options.threshold, options.device, options.fields, options.group)
    application = ScreeningApplication(model, options.input, out)
    application.run()
    rows = application.writer.rows
    if len(rows) < application.writer.file_count:
        raise InputError(f"It stopped after {len(rows):,} files. The same command goes on, and repeats no report.")
    count = Counter(row["status"] for row in rows)
    print(f"Scored {count['ok']:,} files, found {count['ungradable']:,} ungradable, and refused {count['refused']:,}.")
    if by := model.rule.by:
        each = tally(row[GROUP_COLUMN] for row in rows if row["status"] == "ok")
        print(f"Scored files by {by.grouping.title}: {each}. An unknown group gets the lowest threshold.")
    deployment, referrals = application.writer.deployment, application.writer.referrals
    if previous := deployment.previous:
        print(f"The folder's earlier results are by {previous.label}, at the threshold {previous.shown_threshold}.")
    names = "refer", "no referral", "retake", *["withdrawn"] * ("withdrawn" in referrals)
    counts = ", ".join(f"{referrals[name]:,} {name}" for name in names)
    if (task := application.model.task).has_referral:
        print(f"Visits with a new answer: {counts}.")
    else:
        print(f"A model of {task.name} has no rule for a referral, so the visits get no answer.")
    if deployment.superseded:
        print(f"Earlier reports that no longer hold: {deployment.superseded:,}. They are in {out / SUPERSEDED}.")
        print("If you sent them to an archive, send it the new reports too, which replace or withdraw them.")
    print(
        f"The results are in {' and '.join(map(str, filter(Path.exists, (deployment.results, deployment.referrals))))}"
    )


def _end_with(parent: int) -> None:
    """Have Linux kill this process when the command is killed, which may have happened already."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)


def _main() -> None:
    _end_with(int(sys.argv[2]))
    try:
        _run(Path(sys.argv[3]), Path(sys.argv[4]), DeployOptions.model_validate_json(sys.argv[1]))
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
