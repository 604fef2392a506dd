"""What `--threshold_by` gives finished runs, on rows that did not choose the thresholds. See docs/tasks.md.

python -m benchmarks.group_thresholds RUN... --threshold_by age:40:60:80

The runs need not have had the flag, and a study's folder stands for all its runs. As in training, the val split
chooses and the test split is counted. With `--folds 5`, the patients of both splits are dealt out to folds, and each
fold is counted at the thresholds that the others chose, which shows what a larger val split would give.

The one threshold to beat gives every group the aim. For a floor it is the model's own without the flag, and for a
target it is the lowest of the groups'.
"""

from dataclasses import replace
from pathlib import Path

import fire
import numpy as np
import pandas as pd

from fas_monai import audit_predictions, compare_predictions
from fas_monai.audit.runs import output_columns
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.decisions.by_group import GroupChooser
from fas_monai.runs.decisions.choosing import RuleChooser
from fas_monai.runs.group_thresholds import NO_GROUP
from fas_monai.runs.record import RunRecord
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.reading import Table
from fas_monai.tables.status import read_status


def read(run, threshold_by):
    """The val and test rows as one manifest, their probabilities, and which are in the test split."""
    record = RunRecord.read(run / "run.json")
    layout = replace(record.layout, attribute=[threshold_by])
    val, test = (layout.read(run / name) for name in ("val_predictions.csv", "predictions.csv"))
    rows = pd.concat([val.frame, test.frame], ignore_index=True)
    manifest = Manifest(Table(rows, str(run), test.header), layout, run, stored=True)
    columns = [name for _, name in sorted(output_columns(DecisionRule.of(record)).items())]
    probabilities = manifest.table.frame[columns].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    return manifest, probabilities, np.array(manifest.rows) >= len(val.frame)


def decisions(manifest, probabilities, rounds, threshold_by, sensitivity=None, floor=None):
    """Each counted row's decision under both rules, and the groups that took the pooled threshold in some round."""
    table, units = manifest.table, manifest.units()
    usable = units.without(read_status(table, table.column("probability")) == "excluded")
    one, each, too_few = *np.full((2, len(probabilities)), np.nan), set()
    for counted in rounds:
        rows = np.flatnonzero(usable & ~counted)
        groups = replace(manifest.groups, codes=manifest.groups.codes[rows])
        chooser = RuleChooser(manifest.task, manifest.targets[rows], units.take(rows), groups, None, sensitivity, floor)
        pooled, _ = chooser.choose(probabilities[rows])
        rule, _ = GroupChooser.of(chooser, threshold_by, manifest, rows, counted).choose(probabilities[rows], pooled)
        one[counted] = (pooled if floor else rule.of_group(NO_GROUP)).decide(probabilities)[counted]
        each[counted] = rule.decide(probabilities, rule.groups_in(manifest))[counted]
        too_few |= set(rule.by.too_few)
    return one, each, too_few


def measure(run, threshold_by, aim=0.85, folds=0, replicates=1000):
    """A row for each group's sensitivity, and one for everyone's specificity, under a target and under a floor."""
    manifest, probabilities, is_test = read(run, threshold_by)
    patient = manifest.units().patient
    fold = np.random.default_rng(0).permutation(patient.max() + 1)[patient] % max(folds, 1)
    rounds = [fold == number for number in range(folds)] or [is_test]
    options, found = manifest.audit_options() | {"decision": "@decision", "replicates": replicates}, []
    for kind in ("sensitivity", "floor"):
        *decided, too_few = decisions(manifest, probabilities, rounds, threshold_by, **{kind: aim})
        one, each = (
            manifest.table.frame.assign(**{"@decision": pd.array(column, "Int8")})[np.any(rounds, axis=0)]
            for column in decided
        )
        changes = compare_predictions(one, each, id=manifest.layout.image_column, **options).table
        metrics = audit_predictions(each, cross=False, **options).metrics
        before = changes.query("metric == 'sensitivity'").set_index("group")["a"]
        for row in metrics.query("metric == 'sensitivity' and group not in ('', 'unknown')").itertuples():
            is_met = row.ci_high >= aim and (kind == "floor" or row.ci_low <= aim)
            figures = before[row.group], row.value, row.ci_low, row.ci_high
            found.append((kind, f"sensitivity, {row.group}", row.positives, *figures, is_met, row.group in too_few))
        row = changes.query("metric == 'specificity' and group == ''").iloc[0]
        found.append((kind, "specificity", np.nan, row["a"], row["b"], np.nan, np.nan, np.nan, np.nan))
        gain = row["difference"], row["ci_low"], row["ci_high"]
        found.append((kind, "gain in specificity", np.nan, np.nan, *gain, np.nan, np.nan))
    columns = ["aim", "metric", "positives", "one threshold", "by group", "ci_low", "ci_high", "met", "too few"]
    return pd.DataFrame(found, columns=columns).set_index(["aim", "metric"]).astype(float)


def main(*runs, threshold_by, aim=0.85, folds=0, replicates=1000):
    """`met` is 1 if the interval reaches the floor, or holds the target. `too few` groups took the pooled threshold."""
    folders = [found for run in map(Path, runs) for found in sorted(run.glob("runs/*")) or [run]]
    tables = {}
    for folder in folders:
        table = measure(folder, threshold_by, aim, folds, replicates)
        tables.setdefault(RunRecord.read(folder / "run.json").settings["method"], []).append(table)
        print(f"\n{folder}\n{table.round(3).to_string(na_rep='')}", flush=True)
    for method, of_runs in tables.items():
        if len(of_runs) > 1:
            mean = pd.concat(of_runs).groupby(level=[0, 1], sort=False).mean()
            print(f"\nThe mean of {len(of_runs)} runs of {method}\n{mean.round(3).to_string(na_rep='')}")


if __name__ == "__main__":
    fire.Fire(main)
