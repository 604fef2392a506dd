"""Every command and every Python block of the manual runs, in the order of its page."""

import json
import re

import pandas as pd
import pytest
import torch
from manual_pages import PAGES, blocks, steps_of, text_of
from manual_terminal import is_slow, runner_of
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fas_monai.runs import TrainedModel

STEPS = {page: steps for page in PAGES if (steps := steps_of(page))}
COMMANDS = [(page, step) for page, steps in STEPS.items() for step in steps if step.kind == "command"]


def test_every_command_is_one_that_the_tests_can_run():
    assert [(page, step.text) for page, step in COMMANDS if not runner_of(step)] == []


@pytest.mark.parametrize("page", [page for page, steps in STEPS.items() if not all(map(is_slow, steps))])
def test_a_page_runs_and_writes_the_files_that_it_names(page, reader):
    terminal = reader.after(page)
    named = re.findall(r"`([\w./-]+/[\w.-]*)`", text_of(page))
    promised = [path for path in named if any(path.startswith(f"{output}/") for output in terminal.outputs)]
    assert [path for path in promised if not (terminal.folder / path).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "step"),
    [pytest.param(page, step, id=f"{page}: {step.text[:40]}") for page, step in COMMANDS if is_slow(step)],
)
def test_a_slow_command_runs(page, step, reader):
    reader.terminal(page).follow([step])


def test_the_tutorials_service_answers_as_the_model_scored_the_same_scan(reader):
    folder = reader.after("tutorial.md").folder
    assert blocks("tutorial.md", "text")[0].split()[0] == (folder / "data.csv").read_text().split()[0]
    plain, fas = (pd.read_csv(folder / "runs" / method / "split.csv") for method in ("plain", "fas"))
    assert plain.equals(fas) and fas.groupby("patient")["split"].nunique().max() == 1

    (scan,), (visit,) = (
        pd.read_csv(folder / "results" / name).itertuples() for name in ("results.csv", "referrals.csv")
    )
    (expected,) = TrainedModel(folder / "runs" / "fas").predict([folder / "north" / "0001_right.jpg"])
    assert (scan.status, scan.eye) == ("ok", "right")
    assert scan.probability == pytest.approx(expit(expected.logits[0]), abs=1e-4)
    assert [len(list((folder / "results" / name).glob("*.dcm"))) for name in ("pdf", "referrals")] == [1, 1]
    assert visit.referral == ("refer" if scan.decision else "retake")


def test_the_readmes_lines_add_fas_to_a_script(reader):
    script = reader.after("README.md").variables
    images = torch.stack([item["image"] for item in script["items"]])
    assert script["fas"].visited.all() and roc_auc_score(images[:, 0] > 0, script["network"](images).detach()) > 0.9


def test_the_examples_of_training_do_what_their_pages_say(reader):
    training, tasks, volumes = (reader.after(page).folder for page in ("training.md", "tasks.md", "oct.md"))
    own, gpu = (json.loads((training / "runs" / name / "run.json").read_text()) for name in ("own", "gpu"))
    assert own["network"]["_target_"].endswith("DenseNet121") and gpu["settings"]["batch_size"] == 32
    assert {"predicted_grade", "probability_oedema", "decision"} < set(
        pd.read_csv(tasks / "runs/grades/predictions.csv")
    )
    assert len(pd.read_csv(tasks / "runs/folds/predictions.csv")) == len(pd.read_csv(tasks / "data.csv"))
    assert pd.read_csv(volumes / "scores.csv")["deciding_b_scan"].between(1, 5).all()
