"""The whole `audit` command against fairlearn's bootstrap of AUC alone, and its growth up to 1,000,000 rows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fire
import numpy as np
from fairlearn.metrics import MetricFrame
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from benchmarks.simulations import AUCS, predictions


def table(rows):
    (frame,) = predictions(np.random.default_rng(0), [AUCS["unfair"]], eyes=1, people=rows)
    return frame.assign(score=expit(frame["score"] - 2))


def run_command(frame, replicates):
    """The seconds and peak gigabytes of an audit with every figure, from start-up to the saved report."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder, "predictions.csv"), index=False)
        flags = f"--score score --label label --groups group --threshold 0.3 --replicates {replicates}".split()
        start = time.perf_counter()
        command = [sys.executable, "-m", "fas_monai", "audit", path, *flags, "--out", folder]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(status, command)
        return time.perf_counter() - start, usage.ru_maxrss / 2**20


def fairlearn_seconds(frame, replicates):
    start = time.perf_counter()
    data = {"y_true": frame["label"], "y_pred": frame["score"], "sensitive_features": frame["group"]}
    MetricFrame(metrics=roc_auc_score, **data, n_boot=replicates, ci_quantiles=[0.025, 0.975], random_state=0)
    return time.perf_counter() - start


def main(sizes=(10_000, 100_000, 1_000_000)):
    frame = table(10_000)
    ours, theirs = run_command(frame, 10_000)[0] / 10_000, fairlearn_seconds(frame, 500) / 500
    print(
        f"A replicate: {ours * 1e3:.3f} ms against fairlearn's {theirs * 1e3:.1f} ms, {theirs / ours:.0f} times as fast"
    )
    for rows in sizes:
        seconds, gigabytes = run_command(table(rows), 2000)
        print(f"{rows:>9,} rows, 2,000 replicates: {seconds:6.1f} s, {gigabytes:.2f} GB")


if __name__ == "__main__":
    fire.Fire(main)
