import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import omits
from scipy.stats import binomtest, norm
from sklearn.metrics import roc_auc_score

from fas_monai import InputError, compare_predictions, compute_es_auc


def compare(a, b, **options):
    return compare_predictions(a, b, **{"id": "id", "score": "score", "label": "label", "groups": "race"} | options)


def rows_of(comparison):
    return comparison.differences.set_index(["attribute", "group", "metric"]).sort_index()


def noisier(rows, spread, seed=1):
    return rows.assign(score=rows.score + np.random.default_rng(seed).normal(size=len(rows)) * spread)


def delong(label, a, b):
    """The standard error of the difference of two AUCs (DeLong et al. 1988)."""
    wins = [np.sign(s[label == 1][:, None] - s[label == 0]) / 2 for s in (a, b)]
    return np.sqrt(sum((wins[1] - wins[0]).mean(axis).var(ddof=1) / wins[0].shape[1 - axis] for axis in (0, 1)))


@pytest.mark.parametrize("spread", [0.05, 0.1, 0.3])
def test_the_paired_auc_test_agrees_with_delongs(predictions, spread):
    a = predictions.query("eye == 'left'")
    b = noisier(a, spread)
    row = rows_of(compare(a, b, replicates=5000)).loc["", "", "auc"]
    difference = roc_auc_score(b.label, b.score) - roc_auc_score(a.label, a.score)
    se = delong(*(column.to_numpy() for column in (a.label, a.score, b.score)))
    assert row.difference == pytest.approx(difference, abs=1e-9)
    assert (row.ci_high - row.ci_low) / 2 == pytest.approx(1.96 * se, rel=0.04)
    assert row.p == pytest.approx(2 * norm.sf(abs(difference) / se), abs=0.015)


def test_the_command_pairs_rows_in_any_order(predictions, tmp_path, command):
    b = noisier(predictions, 0.2)
    predictions.to_csv(tmp_path / "a.csv")
    b.sample(frac=1, random_state=0).rename(columns={"score": "new"}).to_csv(tmp_path / "b.csv", sep=";")
    flags = [
        "--id",
        "id",
        "--score",
        "score",
        "--score_b",
        "new",
        "--label",
        "label",
        "--groups",
        "race",
        "--patient",
        "patient",
    ]
    command("compare", tmp_path / "a.csv", tmp_path / "b.csv", *flags, "--out", tmp_path)
    table = pd.read_csv(tmp_path / "comparison.csv").fillna({"attribute": "", "group": ""})
    assert ",".join(table) == "attribute,group,metric,difference,ci_low,ci_high,p,p_holm"
    pd.testing.assert_frame_equal(table, compare(predictions, b, patient="patient").differences)
    before, after = (compute_es_auc(rows.score, rows.label, rows.race) for rows in (predictions, b))
    assert table.query("metric == 'es_auc'").difference.item() == pytest.approx(after - before)
    ranked = table.sort_values("p")
    assert list(ranked.p_holm) == pytest.approx(
        (ranked.p * np.arange(len(table), 0, -1)).cummax().clip(upper=1).tolist()
    )


def test_a_model_does_not_differ_from_itself(predictions):
    predictions.loc[:9, "race"] = "rare"
    table = compare(predictions, predictions, threshold=0.4).differences.dropna()
    assert (table.difference == 0).all()
    assert (table.p == 1).all()


def test_a_few_changed_decisions_are_no_proof(predictions):
    b = predictions.copy()
    b.loc[b.query("label == 1 and score < 0.4").index[:4], "score"] = 0.4
    assert binomtest(0, 4).pvalue > 0.05
    assert rows_of(compare(predictions, b, threshold=0.4)).p["", "", "sensitivity"] > 0.05


def test_says_when_es_auc_rose_only_because_the_best_group_fell(predictions):
    levelled = noisier(predictions, np.where(predictions.race == "b", 0, 0.45))
    result = compare(predictions, levelled)
    assert rows_of(result).difference["race", "", "es_auc"] > 0
    assert "'second model' has the higher ES-AUC by race only because its best group" in " ".join(result.findings)
    lifted = predictions.assign(score=predictions.score + 0.3 * predictions.label * (predictions.race == "b"))
    text = " ".join(compare(predictions, lifted).findings)
    assert omits(text, "only because")
    assert "Worst group's AUC by race: 'second model' is better." in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.replace("image7", "image3"), "the id 'image3' repeats, in rows 3, 7"),
        (lambda rows: rows.replace("image7", "other"), "only Table A has 'image7'\n  only Table B has 'other'"),
        (lambda rows: rows.assign(label=rows.label ^ (rows.id == "image5")), "'label' for the ids 'image5'"),
        (lambda rows: rows.assign(race=rows.race.mask(rows.id == "image5")), "'race' for the ids 'image5'"),
        (lambda rows: rows.replace("p0", "q0"), "'patient' for the ids 'image0', 'image1'"),
    ],
)
def test_tables_that_do_not_pair_are_refused_by_name(predictions, change, message):
    with pytest.raises(InputError, match=message):
        compare(predictions, change(predictions), patient="patient")


def test_two_run_folders_need_no_flag(trained, command, tmp_path):
    other = Path(shutil.copytree(trained, tmp_path / "other"))
    record, rows = (
        json.loads((other / "run.json").read_text("utf-8")),
        pd.read_csv(other / "predictions.csv", dtype=str),
    )
    rows.assign(probability=rows.probability.astype(float) ** 2).to_csv(other / "predictions.csv", index=False)
    (other / "run.json").write_text(json.dumps(record | {"threshold": 0.0}))
    typed = [sys.executable, "-X", "importtime", "-m", "fas_monai", "compare", trained, other, "--out", tmp_path / "o"]
    imported = " ".join(subprocess.run(typed, capture_output=True, text=True, check=True).stderr.split())
    assert "| pandas" in imported and "| torch" not in imported
    flags = {
        "id": "image",
        "score": "probability",
        "groups": "group",
        "threshold": record["threshold"],
        "threshold_b": 0,
    }
    expected = compare(trained / "predictions.csv", other / "predictions.csv", **flags).differences
    assert pd.read_csv(tmp_path / "o" / "comparison.csv").difference.tolist() == pytest.approx(
        expected.difference.tolist()
    )
    rows.assign(tripled=3 * rows.probability.astype(float)).to_csv(other / "predictions.csv", index=False)
    assert "sensitivity" not in set(compare_predictions(trained, other, score_b="tripled", replicates=20).table.metric)
    record["settings"]["positive"] = ["0"]
    (other / "run.json").write_text(json.dumps(record))
    for b, message in ((other, "different labels"), (tmp_path / "o", "not the folder of a training run")):
        with pytest.raises(SystemExit, match=message):
            command("compare", trained, b, "--out", tmp_path / "o")
    with pytest.raises(SystemExit, match="pass --id, --score, --label"):
        command("compare", trained / "predictions.csv", other / "predictions.csv", "--out", tmp_path / "o")


def test_the_first_sentence_names_both_models_and_needs_no_groups(predictions, tmp_path, command, capsys):
    rows = predictions.assign(old=noisier(predictions, 0.3).score, glaucoma=predictions.label).drop(columns="label")
    aucs = [roc_auc_score(rows.glaucoma, rows[name]) for name in ("score", "old")]
    for name in ("old", "score"):
        (tmp_path / name).mkdir()
        rows.assign(p=rows[name]).to_csv(tmp_path / name / "predictions.csv")
    flags = ("--label", "glaucoma", "--replicates", 100, "--out", tmp_path / "out")
    command("compare", tmp_path / "old/predictions.csv", "--score", "old", "--score_b", "score", *flags)
    command(
        "compare",
        *(tmp_path / name / "predictions.csv" for name in ("old", "score")),
        "--id",
        "id",
        "--score",
        "p",
        *flags,
    )
    lead = f"'score' detects glaucoma better than 'old': its AUC is {aucs[0]:.3f} against {aucs[1]:.3f}, a difference"
    printed = capsys.readouterr().out
    assert printed.startswith(lead) and printed.count(lead) == 2 and "The AUC favours 'score'." in printed
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "No groups were compared" in page and not re.search(
        r"\b[AB]\b(?! [a-z])|\bnan\b", page.split("<svg")[0].split("<body>")[1]
    )
    named = compare(predictions, noisier(predictions, 0.3), names="v1,v2", replicates=100)
    assert named.verdict[0].startswith("'v2' detects the finding worse than 'v1'")


def test_the_verdict_names_the_group_that_loses_and_counts_the_errors(predictions):
    b = noisier(predictions, np.where(predictions.race == "a", 0.6, 0))
    verdict = " ".join(compare(predictions, b, threshold=0.4, replicates=200).verdict)
    assert "'second model' is worse where race is a (" in verdict and "where race is b" not in verdict
    missed = [len(rows.query("label == 1 and score < 0.4")) for rows in (b, predictions)]
    assert f"'second model' misses {missed[0]} and 'first model' misses {missed[1]}." in verdict


def test_a_tiny_loss_is_called_small_and_its_interval_stays_below_zero(predictions):
    rows = predictions.assign(worse=predictions.score - 0.002 * predictions.label * (predictions.index % 7 == 0))
    lead = compare_predictions(rows, score="score", score_b="worse", label="label", replicates=100).verdict[0]
    assert "worse than 'score', by less than the margin of 0.05" in lead and lead.endswith("to -0.000).")


def test_a_misspelt_column_of_scores_does_not_turn_a_model_into_a_reader(predictions):
    rows = predictions.assign(said=predictions.score >= 0.4)
    with pytest.raises(InputError, match="has no column 'scroe'"):
        compare(rows, rows.copy(), score_b="scroe", decision="said")


def test_another_threshold_alone_makes_no_model_the_better(predictions):
    verdict = compare(predictions, predictions, threshold=0.3, threshold_b=0.5, replicates=100).verdict
    assert verdict[0].endswith("'threshold 0.5' has the lower sensitivity and the higher specificity.")
    assert "is worse in sensitivity for every group." in " ".join(verdict)
    assert "may come from their thresholds" in verdict[-1]


def test_forty_equal_decisions_do_not_rule_out_a_loss_of_five_points():
    """A model that lost 5% of the cases would agree on all forty in 13% of studies."""
    rows = pd.DataFrame({"id": range(80), "label": [0, 1] * 40}).eval("score = label * 0.5 + id / 200")
    assert rows_of(compare(rows, rows, groups=[], threshold=0.45, replicates=50)).ci_low["", "", "sensitivity"] < -0.05
