"""The `fas-monai` command. Each command imports what it needs, so that an audit never loads torch."""

import functools
import logging
import os
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fire

from fas_monai.errors import InputError, print_any_text


def manifest(
    dataset: str,
    folder: str,
    *,
    out: str,
    modality: str | None = None,
    overwrite: bool = False,
    encoding: str | None = None,
) -> None:
    """Write the manifest of a public data set.

    Args:
        dataset: odir or fairvision.
        folder: the data set, as it is distributed.
        out: the CSV file to write. The images' paths are relative to it.
        modality: slo (the default) or oct, for FairVision.
        overwrite: replace a manifest that this command wrote.
        encoding: of the data set's table, if it was saved again in another than UTF-8, UTF-16 or Windows-1252.
    """
    from fas_monai.data import public
    from fas_monai.tables.writing import has_header, write_csv

    root, path = Path(folder).expanduser().resolve(), Path(out).expanduser().resolve()
    if path.suffix.lower() != ".csv":
        raise InputError(f"--out must name a .csv file, got {out}.")
    if path.exists() and str(overwrite).lower() != "true":
        raise InputError(f"{path} is already there. Pass another --out, or --overwrite to replace it.")
    if dataset.lower() == "fairvision":
        rows = public.fairvision(root, (modality or "slo").lower(), encoding)
    elif dataset.lower() != "odir":
        raise InputError(f"The data set must be odir or fairvision, got {dataset!r}.")
    elif modality:
        raise InputError("--modality is for fairvision: ODIR-5K has colour photographs only.")
    else:
        rows = public.odir(root, encoding)
    forms = list(rows), [name for name in rows if name != "age"]  # FairVision's ages are in a file of their own.
    if path.exists() and not any(has_header(path, columns) for columns in forms):
        raise InputError(f"{path} is not a manifest that this command wrote, so it stays. Pass another --out.")
    write_csv(
        rows.assign(image=[Path(os.path.relpath(image, path.parent)).as_posix() for image in rows["image"]]), path
    )
    print(f"Wrote {len(rows):,} rows, {rows['label'].sum():,} of them positive, to {path}")


def _show(result: Any, out: str) -> None:
    report = result.save(out)
    print(f"{result}\n\nThe report is {report}")


def audit(
    file: str,
    *,
    score: str,
    label: str,
    groups: str,
    out: str,
    patient: str | None = None,
    threshold: float | None = None,
    positive: str | None = None,
    unknown: str | None = None,
    worse_eye: bool = False,
    cross: bool = True,
    replicates: int = 2000,
    seed: int = 0,
    title: str | None = None,
    encoding: str | None = None,
    negative: str | None = None,
    ungradable: str | None = None,
    known: str | None = None,
    split: str | None = None,
    split_column: str | None = None,
    margin: float = 0.05,
) -> None:
    """Report whether a model is worse for some group.

    Args:
        file: a CSV or .xlsx file with a row for each prediction.
        score: the column of scores.
        label: the column of true labels.
        groups: attributes with commas between, such as sex,age:40:60,race+sex.
        out: the folder for report.html, metrics.csv and the plots.
        patient: the column of patient ids, if its name does not say so. With none, each row is a patient.
        threshold: a score at or above it is a positive decision.
        positive: the labels that count as positive, such as 2,3,4.
        unknown: more values that mean an unknown group.
        worse_eye: score each patient once, by their highest score and label.
        cross: also cross each pair of attributes.
        replicates: of the bootstrap and of the permutations.
        seed: of both.
        title: the report's.
        encoding: of a CSV file that is not UTF-8, UTF-16 or Windows-1252.
        negative: the labels that count as negative, if --positive leaves several.
        ungradable: more labels that mean ungradable. Their rows are left out and counted.
        known: values that are groups though they look unknown, such as NA.
        split: train, val, test or all. By default the test rows, if a column gives the split.
        split_column: that column, if several could be it.
        margin: the smallest gap that matters. An all-clear needs an interval that excludes it.
    """
    flags = {name: value for name, value in locals().items() if name not in ("file", "out")}
    from fas_monai.audit.folder import check_folder
    from fas_monai.audit.single import AUDIT_FILES, audit_predictions

    check_folder(Path(out).expanduser(), AUDIT_FILES, [file])
    _show(audit_predictions(file, **flags), out)


def compare(
    file_a: str,
    file_b: str,
    *,
    out: str,
    id: str | None = None,
    score: str | None = None,
    label: str | None = None,
    groups: str | None = None,
    patient: str | None = None,
    threshold: float | None = None,
    score_b: str | None = None,
    threshold_b: float | None = None,
    positive: str | None = None,
    unknown: str | None = None,
    worse_eye: bool = False,
    replicates: int = 2000,
    seed: int = 0,
    title: str | None = None,
    encoding: str | None = None,
    negative: str | None = None,
    ungradable: str | None = None,
    known: str | None = None,
    split: str | None = None,
    split_column: str | None = None,
    margin: float = 0.05,
) -> None:
    """Report whether model B differs from model A on the same cases.

    Args:
        file_a: the first model's predictions, or its run's folder. Two runs need no flag but --out.
        file_b: the second's, in any order.
        out: the folder for report.html, comparison.csv and the plot.
        id: the column that names each row in both files.
        score: the column of scores.
        label: the column of true labels.
        groups: attributes with commas between, such as sex,age:40:60,race+sex.
        patient: the column of patient ids, if its name does not say so. With none, each row is a patient.
        threshold: a score at or above it is a positive decision.
        score_b: B's column of scores, if it has another name.
        threshold_b: B's threshold, if it has its own.
        positive: the labels that count as positive, such as 2,3,4.
        unknown: more values that mean an unknown group.
        worse_eye: score each patient once, by their highest score and label.
        replicates: of the bootstrap.
        seed: of the bootstrap.
        title: the report's.
        encoding: of CSV files that are not UTF-8, UTF-16 or Windows-1252.
        negative: the labels that count as negative, if --positive leaves several.
        ungradable: more labels that mean ungradable. Their rows are left out and counted.
        known: values that are groups though they look unknown, such as NA.
        split: train, val, test or all. By default the test rows, if a column gives the split.
        split_column: that column, if several could be it.
        margin: the smallest gap that matters. An all-clear needs an interval that excludes it.
    """
    flags = {name: value for name, value in locals().items() if name not in ("file_a", "file_b", "out")}
    from fas_monai.audit.comparison import COMPARISON_FILES, compare_predictions
    from fas_monai.audit.folder import check_folder

    check_folder(Path(out).expanduser(), COMPARISON_FILES, [file_a, file_b])
    _show(compare_predictions(file_a, file_b, **flags), out)


def study(file: str, *, out: str, data: str | None = None, workers: int | None = None, dry_run: bool = False) -> None:
    """Train a grid of models from one YAML file, and report on them. Repeat the command to continue.

    Args:
        file: a YAML file with settings (such as the manifest), methods, attributes and seeds.
        out: the folder for report.html, the tables and the runs.
        data: where the study's relative paths start. By default that is the file's folder.
        workers: runs side by side. By default one for each GPU, or for each core if every backbone is frozen.
        dry_run: check the grid and list its runs, and train nothing.
    """
    flags = dict(locals())
    from fas_monai.study.command import Options, run_study

    run_study(Options(**flags))


def bundle(name: str, *, out: str) -> None:
    """Copy a bundle out of the installed package.

    Args:
        name: fundus_densenet_fas, fundus_resnet_fas, oct_densenet_fas or oct_resnet_fas.
        out: the new or empty folder that becomes the bundle.
    """
    from fas_monai.files import new_folder
    from fas_monai.shipped import shipped_bundle

    source, folder = shipped_bundle(name), Path(out).expanduser().resolve()
    with new_folder(folder) as scratch:
        shutil.copytree(source, scratch, dirs_exist_ok=True)
    print(f"Train it with: python -m monai.bundle run --config_file {shlex.quote(str(folder / 'configs/train.json'))}")


def export(
    run: str,
    *,
    out: str,
    finding: str | None = None,
    onnx: bool = False,
    groups: str | None = None,
    name: str | None = None,
    version: str = "1.0.0",
) -> None:
    """Turn a finished run into a MONAI Bundle that needs neither the training data nor a network.

    Args:
        run: the run's folder, which was its --output_dir.
        out: the new or empty folder that becomes the bundle.
        finding: what the positive label means, as NAME, NAME,CODE or NAME,CODE,SCHEME. By default the run's.
        onnx: write an ONNX model too.
        groups: the attributes for the model card, as in audit. By default the run's.
        name: the model's, for its card and its reports. By default that of the bundle that trained it.
        version: the model's, as three numbers.
    """
    flags = dict(locals())
    from fas_monai.export.command import Options, export_run

    export_run(Options(**flags))


def deploy(bundle: str, *, input: str, out: str, threshold: float | None = None) -> None:
    """Score a folder of ophthalmic DICOM with MONAI Deploy.

    Args:
        bundle: the folder that export wrote.
        input: the folder of DICOM files, at any depth and with any names. It is never changed.
        out: the folder for a DICOM report on each image, and for results.csv.
        threshold: a probability at or above it is a positive decision. By default the model's own.
    """
    flags = dict(locals())
    from fas_monai.deploy.command import Options, start

    start(Options(**flags))


def _parse(arguments: list[str]) -> list[Callable[[], None]]:
    """The command with its arguments, not yet run: Fire objects to a misspelt flag only after its call."""
    flags = Counter(word.partition("=")[0][2:].replace("-", "_") for word in arguments if word.startswith("--"))
    if repeated := [name for name, times in flags.items() if times > 1]:
        raise InputError(f"--{repeated[0]} is given twice. Give it once, with commas between several values.")
    calls: list[Callable[[], None]] = []

    def held(command: Callable[..., None]) -> Callable[..., None]:
        return functools.wraps(command)(lambda *args, **kwargs: calls.append(lambda: command(*args, **kwargs)))

    # Fire would read 007 as a name, 1e3 as a number and a#b as a. Its own switch for that shows up in the help.
    with patch("fire.parser.DefaultParseValue", str):
        commands = (manifest, audit, compare, study, bundle, export, deploy)
        fire.Fire({command.__name__: held(command) for command in commands}, arguments, "fas-monai")
    return calls


def main(arguments: list[str] | None = None) -> None:
    print_any_text()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fas_monai").setLevel(logging.INFO)
    try:
        for call in _parse(sys.argv[1:] if arguments is None else arguments):
            call()
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
