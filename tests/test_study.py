import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from bs4 import BeautifulSoup
from conftest import ROOT, slow
from scipy.stats import ttest_rel
from sklearn.metrics import recall_score, roc_auc_score

from fas_monai.cli import main
from fas_monai.stats.paired import holm
from fas_monai.workflows.study.grid import Grid
from fas_monai.workflows.study.launch import devices_for
from fas_monai.workflows.study.spec import Study, read_study

ODD = "<b>x</b> $x^$"


def write(path, study):
    path.write_text(yaml.safe_dump(study), encoding="utf-8")
    return path


def small(manifest, **changes):
    settings = {"manifest": str(manifest), "frozen": True, "pretrained": False, "image_size": 32, "epochs": 2}
    study = {"settings": settings | changes.pop("settings", {}), "backbones": ["resnet10t"], "replicates": 200}
    return study | {"methods": ["plain", "fas"], "attributes": ["group"], "umap": False} | changes


def grid(study, out):
    return Grid(Study.model_validate(study), out, out)


@pytest.fixture(scope="module")
def finished(pictures, tmp_path_factory):
    """A study with two attributes, tuning and a fraction, as its command leaves it."""
    folder = tmp_path_factory.mktemp("étude")
    rows = pd.read_csv(pictures, dtype=str).rename(columns={"sex": "$sex"}).replace({"F": ODD, "M": "=1+1"})
    rows.to_csv(folder / "m.csv", index=False)
    study = small(
        "m.csv",
        settings={"dataset_dir": str(pictures.parent), "hidden": 4},
        attributes=["group", "$sex"],
        methods=["plain", "fas"],
        seeds=[0, 1],
        tune={"fas_tau": [1, 0.5]},
        fractions={"values": [0.5], "group": {"group": "minority"}, "methods": ["plain"]},
        umap=True,
    )
    with patch.dict(os.environ, NUMBA_DISABLE_JIT="1"):  # Compiling UMAP takes longer than it runs on so few points.
        main(["study", str(write(folder / "s.yaml", study)), "--out", str(folder / "out")])
    return folder / "out"


def table(out, name):
    return pd.read_csv(out / f"{name}.csv").fillna({"group": "", "settings": ""})


def test_every_method_has_the_same_budget_and_plain_runs_once(finished):
    runs = table(finished, "runs")
    assert (runs.groupby(["attribute", "fraction", "method"])["settings"].nunique() == 2).all()
    assert runs.query("fraction == 1").groupby("method")["run"].nunique().to_dict() == {"fas": 8, "plain": 4}
    assert len(list((finished / "runs").iterdir())) == 16
    half = json.loads((finished / runs.query("fraction < 1")["run"].iloc[0] / "run.json").read_text())
    assert half["train_images"]["groups"] == [36, 16]


def test_settings_are_chosen_on_validation_and_figures_match_scikit_learn(finished):
    def aucs(runs, name, group=None):
        tables = [pd.read_csv(finished / run / name) for run in runs]
        tables = [rows[rows["group"] == group] if group else rows for rows in tables]
        return np.array([roc_auc_score(rows["label"], rows["probability"]) for rows in tables])

    runs, tested = table(finished, "runs").query("attribute == 'group' and fraction == 1"), {}
    for method, own in runs.groupby("method"):
        merits = {label: aucs(rows["run"], "val_predictions.csv").mean() for label, rows in own.groupby("settings")}
        chosen = own.query("chosen == 1")
        assert merits[chosen["settings"].iloc[0]] == pytest.approx(max(merits.values()))
        tested[method] = aucs(chosen["run"], "predictions.csv", "minority")
        query = "method == @method and split == 'test' and group == 'minority' and fraction == 1 and metric == 'auc'"
        (row,) = table(finished, "results").query(query).itertuples()
        assert (row.mean, row.sd) == pytest.approx((tested[method].mean(), tested[method].std(ddof=1)))
    (row,) = table(finished, "comparisons").query("group == 'minority' and metric == 'auc'").itertuples()
    assert row.difference == pytest.approx((tested["fas"] - tested["plain"]).mean())
    assert row.p_seeds == pytest.approx(ttest_rel(tested["fas"], tested["plain"]).pvalue, nan_ok=True)
    assert row.ci_low <= row.difference <= row.ci_high and row.verdict == "too few cases"


def test_sensitivity_specificity_and_the_summaries_of_the_groups_match_scikit_learn(finished):
    def metrics(run):
        rows, found = pd.read_csv(finished / run / "predictions.csv"), {}
        rows["referred"] = ~(rows["probability"] < json.loads((finished / run / "run.json").read_text())["threshold"])
        for group, part in [("", rows), *rows.groupby("group")]:
            for metric, label in (("sensitivity", 1), ("specificity", 0)):
                found[metric, group] = recall_score(part["label"], part["referred"], pos_label=label)
        found["equal_opportunity", ""] = abs(found["sensitivity", "minority"] - found["sensitivity", "majority"])
        aucs = [roc_auc_score(part["label"], part["probability"]) for _, part in rows.groupby("group")]
        return found | {("mean_group_auc", ""): np.mean(aucs)}

    chosen = table(finished, "runs").query("attribute == 'group' and fraction == 1 and chosen == 1")
    means = {method: pd.DataFrame(map(metrics, runs)).mean() for method, runs in chosen.groupby("method")["run"]}
    results = table(finished, "results").query("attribute == 'group' and fraction == 1 and split == 'test'")
    for method, rows in results.set_index(["metric", "group"]).groupby("method"):
        rows = rows.loc[list(means[method].index)]
        assert rows["mean"].tolist() == pytest.approx(means[method].tolist())
        assert rows.eval("ci_low <= mean <= ci_high and ci_low < ci_high").all()
    tests = table(finished, "comparisons").query("attribute == 'group'").set_index(["metric", "group"])
    gains = means["fas"] - means["plain"]
    assert tests["difference"][list(gains.index)].tolist() == pytest.approx(gains.tolist())
    for _, family in tests.dropna(subset="p_seeds").groupby(lambda key: "auc" in key[0]):
        adjusted = holm(family[["p_bootstrap", "p_seeds"]].max(axis=1).to_numpy())
        assert family["p_holm"].tolist() == pytest.approx(adjusted)


def test_the_page_has_every_plot_and_keeps_text_as_text(finished, browser):
    page = browser(finished / "report.html", "--dump-dom")
    assert "<b>x" not in page.stdout and "&lt;b&gt;x&lt;/b&gt; $x^$" in page.stdout
    assert page.stdout.count("<svg") == 7 and "Content Security Policy" not in page.stderr
    assert "'=1+1" in (finished / "results.csv").read_text()
    assert (table(finished, "costs").iloc[:, 2:] > 0).all().all()
    assert set(table(finished, "sample_size")["fraction"]) == {0.5}


def test_the_first_line_says_which_runs_do_not_beat_chance(finished, command, capsys, tmp_path):
    copy = Path(shutil.copytree(finished, tmp_path / "out"))
    study = yaml.safe_load((finished.parent / "s.yaml").read_text(encoding="utf-8"))
    study |= {"umap": False, "attributes": ["group"], "fractions": [], "replicates": 20}
    file = write(finished.parent / "again.yaml", study)
    for path in copy.glob("runs/*/val_predictions.csv"):
        rows = pd.read_csv(path, dtype=str)
        rows.assign(probability=rows["label"] if path.parent.name.startswith("plain") else 0.5).to_csv(
            path, index=False
        )
        record = json.loads(path.with_name("run.json").read_text())
        leak = {"variable": "the patient's id", "source": "ids", "auc": 0.9, "low": 0.8, "high": 0.95}
        record["leakage"]["associations"] = [record["leakage"]["associations"][0] | leak]
        path.with_name("run.json").write_text(json.dumps(record))
    command("study", file, "--out", copy)
    first = (copy / "report.html").read_text(encoding="utf-8").partition('<p class="caution">')[2].partition("</p>")[0]
    assert (
        "2 of 4 chosen runs do not beat chance on validation" in first
        and "resnet10t with FAS" in first
        and "with plain" not in first
    )
    said = capsys.readouterr().out
    assert "do not beat chance" in said.splitlines()[2] and said.count("predicted without the image") == 1


def report_on(minority, finished, command, tmp_path):
    """Two seeds of made-up predictions. They are perfect in the majority, and `minority` has each method's others."""
    copy, rng = Path(shutil.copytree(finished, tmp_path / "out")), np.random.default_rng(0)
    study = yaml.safe_load((finished.parent / "s.yaml").read_text(encoding="utf-8"))
    study |= {"umap": False, "attributes": ["group"], "fractions": [], "replicates": 100, "tune": {}}
    rows = pd.DataFrame({"label": [0, 1] * 600, "group": np.repeat(["majority", "minority"], 600), "$sex": "F"})
    rows = rows.assign(image=rows.index, patient=rows.index)
    for run in copy.glob("runs/*"):
        score = np.r_[rows["label"][:600], minority[run.name.partition("_")[0]]]
        for name in ("predictions.csv", "val_predictions.csv"):
            rows.assign(probability=(score + rng.normal(0, 1e-3, 1200)).clip(0, 1)).to_csv(run / name, index=False)
    command("study", write(finished.parent / f"{tmp_path.name}.yaml", study), "--out", copy)
    page = BeautifulSoup((copy / "report.html").read_text(encoding="utf-8"), "html.parser")
    return copy, page.find(class_="first-screen")


def test_a_gain_in_specificity_that_costs_more_sensitivity_is_not_called_better(finished, command, tmp_path):
    _, screen = report_on({"plain": [1, 1, 0, 1] * 150, "fas": [0] * 600}, finished, command, tmp_path)
    trade = screen.text.partition("A trade-off against plain training:")[2]
    assert "specificity for minority, +50 points" in trade and "with -100 points" in trade
    assert "Better than" not in screen.text and "FAS," not in screen.text.partition("What to do next")[2]


@pytest.mark.parametrize(
    ("better", "line", "step"),
    [("fas", "Better than plain training: FAS in", "Consider FAS"), ("plain", "Worse than", "Nothing here calls")],
)
def test_the_first_screen_says_which_method_is_better_and_what_to_do(better, line, step, finished, command, tmp_path):
    at_chance = dict.fromkeys(("plain", "fas"), np.random.default_rng(0).random(600))
    copy, screen = report_on(at_chance | {better: [0, 1] * 300}, finished, command, tmp_path)
    plain = table(copy, "results").query("method == 'plain' and split == 'test' and group == ''").set_index("metric")
    assert [tile.text for tile in screen.select(".tile b")] == [
        f"{plain['mean']['auc']:.2f}",
        *(f"{plain['mean'][name]:.0%}" for name in ("sensitivity", "specificity")),
    ]
    assert line in screen.text and step in screen.text and "group: minority" in screen.svg.text
    assert ("where group is minority" in screen.text) == (better == "fas")


def test_a_studys_own_split_keeps_copies_together(pictures, tmp_path):
    rows = pd.read_csv(pictures, dtype=str).drop(columns="split")
    for place in rows.index:
        shutil.copy(pictures.parent / rows["image"][place % 60], tmp_path / rows["image"][place])
    rows.to_csv(tmp_path / "m.csv", index=False)
    (data,) = grid(small("m.csv"), tmp_path).data.values()
    split = data.splits[0].rows["split"]
    assert list(split[:60]) == list(split[60:]) and split.nunique() == 3


def test_only_what_changed_runs_again(finished, command, capsys):
    study = yaml.safe_load((finished.parent / "s.yaml").read_text(encoding="utf-8"))

    def to_do(**changes):
        command("study", write(finished.parent / "next.yaml", study | changes), "--out", finished, "--dry_run")
        return int(capsys.readouterr().out.rpartition("runs, and ")[2].split()[0])

    assert to_do(title="Another title") == 0
    assert to_do(seeds=[0, 1, 2]) == 8
    assert to_do(tune={"fas_tau": [1, 0.25]}) == 4
    rows = pd.read_csv(finished.parent / "m.csv", dtype=str)
    rows.head(-1).to_csv(finished.parent / "fewer.csv", index=False)
    assert to_do(settings=study["settings"] | {"manifest": "fewer.csv"}) == 16


@pytest.mark.usefixtures("forked_workers")
def test_a_failed_run_is_reported_and_the_others_are_kept(command, pictures, tmp_path):
    pd.read_csv(pictures).drop(columns="split").to_csv(tmp_path / "m.csv", index=False)
    methods = ["plain", "fas", {"name": "wild", "method": "plain", "learning_rate": 1e30}]
    file = write(tmp_path / "s.yaml", small("m.csv", methods=methods, settings={"dataset_dir": str(pictures.parent)}))
    with pytest.raises(SystemExit, match="1 of the runs failed"):
        command("study", file, "--out", tmp_path / "out")
    runs = table(tmp_path / "out", "runs")
    assert runs["status"].str[:8].tolist() == ["finished", "finished", "failed: "]
    assert "Failed runs" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert set(table(tmp_path / "out", "comparisons")["method"]) == {"fas"}  # So both had one split.


def test_a_changed_image_changes_the_runs(pictures, tmp_path):
    for name in (pictures.name, *pd.read_csv(pictures)["image"]):
        shutil.copy(pictures.parent / name, tmp_path)
    before = set(grid(small(pictures.name), tmp_path).runs)
    os.utime(tmp_path / name, (0, 0))
    assert not before & set(grid(small(pictures.name), tmp_path).runs)


def test_each_gpu_gets_a_worker(pictures, tmp_path, monkeypatch):
    runs = list(grid(small(pictures, seeds=[0, 1]), tmp_path).runs.values())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert devices_for(runs, None) == ["cuda:0", "cuda:1", "cuda:2"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "Did you mean 'seeds'"),
        ({"seeds": [1, 1]}, "1 twice"),
        ({"tune": {"tau": [1, 2]}}, "Did you mean 'fas_tau'"),
        ({"tune": {"fas_tau": [1, -2]}}, "--fas_tau is -2"),
        ({"tune": {"split_seed": [1, 2]}}, "cannot be tuned"),
        ({"settings": {"optimizer#amsgard": True}}, "amsgrad"),
        ({"settings": {"seed": 3}}, "use seeds"),
        ({"methods": ["plain", "adversarial", "fair"]}, r"(?s)--hidden.*--method is 'fair'"),
        ({"backbones": ["resnet81"]}, "Did you mean"),
        ({"attributes": ["race"]}, "no column 'race'"),
        ({"fractions": {"values": 0.5, "group": "nobody"}}, "only majority, minority"),
        ({"settings": {"folds": 3}}, "use folds at the top level"),
        ({"folds": 3, "outside": "sex"}, "a study for each"),
        ({"outside": "site"}, "no column 'site'"),
        ({"seeds": list(range(20000))}, "the limit is 20,000"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_study_is_refused_before_any_run(changes, message, command, pictures, tmp_path):
    with pytest.raises(SystemExit, match=message):
        command("study", write(tmp_path / "s.yaml", small(pictures, **changes)), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_repeated_key_is_refused(command, tmp_path):
    (tmp_path / "s.yaml").write_text("methods: plain\nattributes: sex\nmethods: fas\n")
    with pytest.raises(SystemExit, match="line 3 repeats the key 'methods'"):
        command("study", tmp_path / "s.yaml", "--out", tmp_path / "out")


@pytest.mark.parametrize("path", sorted((ROOT / "studies").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_study_is_valid_and_says_if_its_gap_is_planted(path):
    study = read_study(path)
    assert ("planted" in study.note.lower()) == path.stem.startswith("planted")


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.slow
def test_the_synthetic_study_runs_and_says_that_it_is_synthetic(command, tmp_path):
    study = yaml.safe_load((ROOT / "studies" / "synthetic.yaml").read_text()) | {"umap": False, "seeds": [0]}
    command("study", write(tmp_path / "s.yaml", study), "--out", tmp_path)
    assert "SYNTHETIC" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(pd.read_csv(path)["note"].str.contains("SYNTHETIC").all() for path in tmp_path.glob("*.csv"))
    assert table(tmp_path, "results").query("metric == 'auc' and group == ''")["mean"].min() > 0.6
    assert set(table(tmp_path, "comparisons")["verdict"]) == {"needs more seeds"}


@pytest.mark.parametrize("modality", ["slo", slow("oct")])
@pytest.mark.usefixtures("forked_workers")
def test_the_fairvision_studies_run_on_synthetic_files_of_its_layout(modality, command, pictures, tmp_path):
    rng = np.random.default_rng(0)
    for i, name in enumerate(pd.read_csv(pictures)["image"][:48]):
        path = tmp_path / "fairvision" / "DR" / ("Training", "Validation", "Test")[i // 16] / f"data_{i:05d}.npz"
        path.parent.mkdir(parents=True, exist_ok=True)
        people = dict.fromkeys(("race", "male", "hispanic", "maritalstatus", "language"), i // 2 % 2)
        images = {"slo_fundus": np.load(pictures.parent / name)[..., 0], "oct_bscans": rng.random((8, 20, 20))}
        np.savez(path, dr_subtype=("pdr", "no.dr.diagnosis")[i % 2], **people, **images)
    out = tmp_path / "fairvision" / f"{modality}.csv"
    command("manifest", "fairvision", out.parent, "--modality", modality, "--out", out)
    study = yaml.safe_load((ROOT / "studies" / f"fairvision_{modality}.yaml").read_text()) | {"seeds": [0]}
    study |= {"tune": {}, "umap": False, "replicates": 50}
    assert len(grid(study | {"attributes": study["attributes"][:1]}, tmp_path).runs) >= 7 * 6
    study["settings"] |= {"pretrained": False, "image_size": 32, "epochs": 1}
    study |= {"backbones": ["resnet10t"], "methods": ["plain", "fas"]}
    command("study", write(tmp_path / "s.yaml", study), "--out", tmp_path / "out")
    assert table(tmp_path / "out", "comparisons")["attribute"].nunique() == 5
