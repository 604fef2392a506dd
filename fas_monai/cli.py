"""The `fas-monai` command. Each command imports what it needs, so that an audit never loads torch."""

import logging
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeAlias

from fas_monai.core.arguments import parse
from fas_monai.core.errors import InputError, print_any_text
from fas_monai.core.flags import resolved_path

Command: TypeAlias = Callable[..., None]
COMMANDS: dict[str, tuple[Command, str | None]] = {}


def command(options: str | None = None) -> Callable[[Command], Command]:
    """Make a function a command, whose docstring is its help. Its parameters before `*` are positional.

    `options` names a model of more flags as "module:Class". Those that the user gives arrive in `**flags`.
    """

    def register(function: Command) -> Command:
        COMMANDS[function.__name__] = function, options
        return function

    return register


def load_command(name: str) -> Command:
    """The command with all its flags in its signature."""
    function, options = COMMANDS[name]
    return resolve_name(options).as_keywords(function) if options else function


@command("fas_monai.workflows.manifest:ManifestOptions")
def manifest(dataset: str, folder: str, *, out: str, **flags: Any) -> None:
    """Write the manifest of a public data set.

    Args:
        dataset: odir or fairvision.
        folder: The data set, as it is distributed.
        out: The CSV file to write. The images' paths are relative to it.
    """
    from fas_monai.workflows.manifest import ManifestOptions, write_manifest

    write_manifest(dataset, resolved_path(folder), resolved_path(out), ManifestOptions(**flags))


@command("fas_monai.audit.options:AuditOptions")
def audit(file: str, *, out: str, **flags: Any) -> None:
    """Report whether a model is worse for some group.

    Args:
        file: A CSV or .xlsx file with a row for each prediction, or a run's folder, which needs no flag but --out.
        out: The folder for report.html, metrics.csv and the plots.
    """
    from fas_monai.audit.command import run_audit

    run_audit(file, out, flags)


@command("fas_monai.audit.options:CompareOptions")
def compare(file_a: str, file_b: str | None = None, *, out: str, **flags: Any) -> None:
    """Compare two models, or a model and a reader, on the same cases.

    Args:
        file_a: The first model's predictions, or its run's folder. Two runs need no flag but --out.
        file_b: The second model's, or a reader's answers. Leave it out if the first table has both.
        out: The folder for report.html, comparison.csv and the plot.
    """
    from fas_monai.audit.command import run_comparison

    run_comparison(file_a, file_b, out, flags)


@command("fas_monai.workflows.explain.options:ExplainOptions")
def explain(source: str, *, out: str, **flags: Any) -> None:
    """Test the possible causes of each gap between groups, and say what to try next.

    Args:
        source: A run's folder, or a table of predictions with the flags of audit.
        out: The folder for report.html, explanation.csv and causes.csv. A run's report shows patient images.
    """
    from fas_monai.audit.command import save_and_print
    from fas_monai.workflows.explain.command import explanation_of

    save_and_print(explanation_of(Path(source).expanduser(), Path(out).expanduser(), flags), out)


@command("fas_monai.workflows.adapt.options:AdaptOptions")
def adapt(model: str, *, out: str, **flags: Any) -> None:
    """Fit a model to a new site from a few dozen of its labelled patients.

    Args:
        model: A run's folder, or an exported bundle. It is never changed.
        out: The new or empty folder that becomes the new run.
    """
    from fas_monai.workflows.adapt.command import adapt_model
    from fas_monai.workflows.adapt.options import AdaptOptions

    adapt_model(resolved_path(model), resolved_path(out), AdaptOptions(**flags))


@command("fas_monai.workflows.study.options:StudyOptions")
def study(file: str, *, out: str, **flags: Any) -> None:
    """Train a grid of models from one YAML file, and report on them. Repeat the command to continue.

    Args:
        file: A YAML file with settings (such as the manifest), methods, attributes and seeds.
        out: The folder for report.html, the tables and the runs.
    """
    from fas_monai.workflows.study.command import run_study
    from fas_monai.workflows.study.options import StudyOptions

    run_study(resolved_path(file), resolved_path(out), StudyOptions(**flags))


@command()
def upgrade(folder: str) -> None:
    """Rewrite the configs that an earlier release wrote. Your changes are kept, and so are the old files.

    Args:
        folder: An export, or a copy of a bundle.
    """
    from fas_monai.workflows.upgrade import upgrade_configs

    upgrade_configs(resolved_path(folder))


@command()
def bundle(name: str, *, out: str) -> None:
    """Copy a bundle out of the installed package.

    Args:
        name: A shipped bundle, such as fundus_resnet_fas or oct_densenet_fas.
        out: The new or empty folder that becomes the bundle.
    """
    from fas_monai.workflows.bundle import copy_bundle

    copy_bundle(name, resolved_path(out))


@command("fas_monai.workflows.export.options:ExportOptions")
def export(run: str, *, out: str, **flags: Any) -> None:
    """Turn a finished run into a MONAI Bundle that needs neither the training data nor a network.

    Args:
        run: The run's folder, which was its --output_dir.
        out: The new or empty folder that becomes the bundle.
    """
    from fas_monai.workflows.export.command import export_run
    from fas_monai.workflows.export.options import ExportOptions

    export_run(resolved_path(run), resolved_path(out), ExportOptions(**flags))


@command("fas_monai.deploy.options:DeployOptions")
def deploy(bundle: str, *, out: str, **flags: Any) -> None:
    """Score a folder of DICOM with MONAI Deploy.

    Args:
        bundle: The folder that export wrote.
        out: The folder for the reports, results.csv and referrals.csv.
    """
    from fas_monai.deploy.command import start
    from fas_monai.deploy.options import DeployOptions

    start(resolved_path(bundle), resolved_path(out), DeployOptions(**flags))


@command("fas_monai.deploy.serve.options:ServeOptions")
def serve(bundle: str, *, out: str, **flags: Any) -> None:
    """Receive DICOM over the network, score it, and send the reports to an archive.

    Args:
        bundle: The folder that export wrote.
        out: The folder for the reports, results.csv and referrals.csv.
    """
    from fas_monai.deploy.serve.command import run_service
    from fas_monai.deploy.serve.options import ServeOptions

    run_service(bundle, out, ServeOptions(**flags))


@command("fas_monai.deploy.monitor.options:MonitorOptions")
def monitor(folder: str, *, out: str, **flags: Any) -> None:
    """Report whether a deployed model still fits its images, by month and by device.

    Args:
        folder: The --out of deploy or serve.
        out: The folder for report.html, months.csv, alerts.csv and the plots.
    """
    from fas_monai.deploy.monitor.command import monitor_folder
    from fas_monai.deploy.monitor.options import MonitorOptions

    monitor_folder(Path(folder).expanduser(), Path(out).expanduser(), MonitorOptions(**flags))


def _run(words: list[str]) -> None:
    parser = ArgumentParser("fas-monai", epilog="fas-monai COMMAND --help describes a command's flags.")
    choices = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name, (function, _) in COMMANDS.items():
        choices.add_parser(name, help=(function.__doc__ or "").partition("\n")[0])
    name = parser.parse_args(words[:1] or ["--help"]).name
    function = load_command(name)
    function(**parse(f"fas-monai {name}", function, words[1:]))


def main(arguments: list[str] | None = None) -> None:
    print_any_text()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fas_monai").setLevel(logging.INFO)
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
