"""Images without a result, and the mark of a synthetic model, in the reports."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss, precision_score, recall_score, roc_auc_score

from fas_monai import InputError, audit_predictions, compare_predictions
from fas_monai.runs.record import RunRecord
from fas_monai.tables.manifest import Layout
from fas_monai.workflows.study.embedding import Embeddings
from fas_monai.workflows.study.findings import withheld_findings
from fas_monai.workflows.study.grid import Cell
from fas_monai.workflows.study.scoring import on_common_rows, read_scored

OPTIONS = {"score": "score", "label": "label", "groups": "race", "patient": "patient", "threshold": 0.4}
OPTIONS |= {"replicates": 200}
FLAGS = [word for name, value in OPTIONS.items() for word in (f"--{name}", value)]


def withhold(rows, seed=0):
    """A quarter of group b is ungradable, and a few rows of every group are ungradable or refused."""
    draw = np.random.default_rng(seed).random(len(rows))
    kinds = [draw > 0.97, draw < np.where(rows.race == "b", 0.25, 0.03)]
    status = np.select(kinds, ["refused: it shows no retina", "ungradable: it is blurred"], "ok")
    return rows.assign(status=status, score=rows.score.where(status == "ok"))


def indexed(table):
    return table.fillna({"attribute": "", "group": ""}).set_index(["attribute", "group", "metric"]).sort_index()


def expected(rows):
    graded, referred = rows.dropna(subset="score"), rows.score.fillna(1) >= 0.4
    return {
        "auc": roc_auc_score(graded.label, graded.score),
        "brier": brier_score_loss(graded.label, graded.score),
        "sensitivity": recall_score(rows.label, referred),
        "specificity": recall_score(rows.label, referred, pos_label=0),
        "ppv": precision_score(rows.label, referred),
        "gradable_share": len(graded) / len(rows),
    }


def test_rows_without_a_result_count_as_referred(predictions, command, tmp_path):
    rows = withhold(predictions)
    rows.rename(columns={"status": "image_status"}).assign(status="enrolled").to_csv(tmp_path / "p.csv")
    command("audit", tmp_path / "p.csv", *FLAGS, "--out", tmp_path / "out")
    table = indexed(pd.read_csv(tmp_path / "out" / "metrics.csv"))
    for key, own in {("", ""): rows, ("race", "b"): rows.query("race == 'b'")}.items():
        assert {name: table.value[*key, name] for name in expected(own)} == pytest.approx(expected(own))
        assert (table.n[*key, "auc"], table.n[*key, "sensitivity"]) == (own.score.count(), len(own))
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert f"is needed for {rows.score.isna().sum()} of 1,200 images" in page
    assert "Gradable share by race: a gap." in page


def test_a_patient_with_an_ungradable_eye_is_referred(predictions):
    rows = withhold(predictions)
    people = expected(rows.fillna({"score": np.inf}).groupby("patient").max().replace(np.inf, np.nan))
    value = indexed(audit_predictions(rows, worse_eye=True, **OPTIONS).metrics).value
    assert {name: value["", "", name] for name in people} == pytest.approx(people)


@pytest.mark.parametrize("words", [["alive", "dead"], ["ok", "refused"], ["OK", "OK"]])
def test_an_unrelated_status_changes_nothing(words, predictions):
    rows = predictions.assign(status=words * 600)
    pd.testing.assert_frame_equal(*(audit_predictions(own, **OPTIONS).metrics for own in (rows, predictions)))
    with pytest.raises(InputError, match="row 0: score is empty"):
        audit_predictions(rows.assign(score=rows.score.mask(rows.index == 0)), **OPTIONS)


def test_a_group_or_a_class_without_a_gradable_image(predictions, tmp_path):
    def blurred(where):
        return predictions.assign(status=np.where(where, "ungradable", "ok"), score=predictions.score.mask(where))

    audit = audit_predictions(blurred(predictions.race == "c"), **OPTIONS)
    own = indexed(audit.metrics).loc["race", "c"]
    assert (own.value["gradable_share"], own.value["sensitivity"], own.value["specificity"]) == (0, 1, 0)
    assert own.note["auc"].startswith("undefined: no gradable") and audit.save(tmp_path).exists()
    with pytest.raises(InputError, match="no positive case has a score"):
        audit_predictions(blurred(predictions.label == 1), **OPTIONS)


def test_two_models_that_withhold_different_rows(predictions):
    a, b = withhold(predictions), withhold(predictions.eval("score = score + label / 20"), seed=1)
    difference = indexed(compare_predictions(a, b, id="id", **OPTIONS).differences).difference["", ""]
    both = a.score.notna() & b.score.notna()
    assert difference["auc"] == pytest.approx(np.diff([roc_auc_score(m.label[both], m.score[both]) for m in (a, b)])[0])
    before, after = (expected(model.assign(score=model.score.clip(upper=1))) for model in (a, b))
    for name in ("sensitivity", "specificity", "gradable_share"):
        assert difference[name] == pytest.approx(after[name] - before[name])


def test_a_study_counts_the_images_that_all_its_runs_scored(predictions, tmp_path, monkeypatch):
    cells, test, chosen = [Cell("net", "race", 1.0, method) for method in ("plain", "fas")], {}, {}
    tables = [withhold(predictions, seed).rename(columns={"score": "probability"}) for seed in (0, 1)]
    settings = SimpleNamespace(layout=lambda: replace(Layout(), image_column="id"))
    for cell, rows in zip(cells, tables, strict=True):
        folder = SimpleNamespace(predictions=tmp_path / f"{cell.method}.csv", features=tmp_path / f"{cell.method}.npy")
        rows.to_csv(folder.predictions)
        np.save(folder.features, rows.index[rows.status == "ok"].to_numpy())
        run = SimpleNamespace(folder=folder, settings=settings, record=RunRecord(settings={}, threshold=0.5))
        test[cell], chosen[cell] = read_scored([run], "race", "test", 20)[""], [SimpleNamespace(run=run)]
    methods = [SimpleNamespace(name="fas", settings={"method": "fas"})]
    grid = SimpleNamespace(study=SimpleNamespace(methods=methods))
    test = {cell: {0: scored} for cell, scored in on_common_rows(test).items()}
    results = SimpleNamespace(test=test, chosen=chosen, grid=grid)
    both = predictions[(tables[0].status == "ok") & (tables[1].status == "ok")]
    assert results.test[cells[1]][0].figures["auc", ""] == pytest.approx(roc_auc_score(both.label, both.score))
    alone = indexed(audit_predictions(tables[1], **OPTIONS | {"score": "probability", "threshold": 0.5}).metrics)
    for metric in ("sensitivity", "specificity"):  # The other run's refusals are no referrals of this one.
        assert results.test[cells[1]][0].figures[metric, "b"] == pytest.approx(alone.value["race", "b", metric])
    assert f"uses only the {len(both):,} that all runs scored" in str(next(withheld_findings(results)))
    monkeypatch.setattr(Embeddings, "_embed", lambda _, features: features)
    monkeypatch.setattr("fas_monai.workflows.study.plots.embeddings", lambda points, groups: (points, groups))
    points, groups = Embeddings(results, "plain").plot("net", "race")
    for places in points.values():
        assert both.race[places].tolist() == [groups.names[code] for code in groups.codes]


@pytest.mark.parametrize("column", ["note", "model_note"])
def test_every_table_of_a_synthetic_model_says_so(column, predictions, command, tmp_path):
    predictions.assign(**{"note": "seen twice", column: "trained on SYNTHETIC phantoms"}).to_csv(tmp_path / "p.csv")
    predictions.assign(note="seen twice").to_csv(tmp_path / "real.csv")
    command("audit", tmp_path / "p.csv", *FLAGS, "--out", tmp_path / "a")
    command("compare", tmp_path / "real.csv", tmp_path / "p.csv", "--id", "id", *FLAGS, "--out", tmp_path / "c")
    for table in (tmp_path / "a" / "metrics.csv", tmp_path / "c" / "comparison.csv"):
        assert pd.read_csv(table).note.str.contains("SYNTHETIC").all()
        assert "SYNTHETIC" in table.with_name("report.html").read_text(encoding="utf-8")
    assert "SYNTHETIC" not in str(audit_predictions(tmp_path / "real.csv", **OPTIONS))
