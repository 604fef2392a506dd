"""Runs, studies and caches that are killed, starved of disk, or robbed of an image."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from conftest import FORKS, run_config, slow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_training import interrupt

from fas_monai import InputError
from fas_monai.cli import main
from fas_monai.runs import RunFolder
from fas_monai.training import epochs


def train(flags):
    if not RunFolder(flags["output_dir"]).finished:
        run_config("train", **flags)


def study(arguments):
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _: fork  # A new interpreter for each worker would take most of the time.
    main(arguments)


def doomed(work, argument, in_save):
    """Do the work in a group of processes of its own. All die in the `in_save`th save, with half the file written."""
    os.setpgrp()
    torch.set_num_threads(1)
    saves, fsync = count(), os.fsync

    def die_or_sync(file):
        if next(saves) == in_save:
            file.truncate(file.seek(0, os.SEEK_END) // 2)
            os.killpg(0, signal.SIGKILL)
        fsync(file)

    os.fsync = die_or_sync
    work(argument)


def attempt(work, argument, *, after=None, in_save=None):
    """Returns the exit code and the seconds that it took."""
    process = FORKS.Process(target=doomed, args=(work, argument, in_save))
    process.start()
    start = time.perf_counter()
    process.join(after)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL) if os.getpgid(process.pid) == process.pid else process.kill()
        process.join()
    return process.exitcode, time.perf_counter() - start


def assert_same_run(run, whole):
    for name in ("predictions.csv", "val_predictions.csv", "history.csv"):
        assert (run / name).read_text() == (whole / name).read_text()
    assert RunFolder(run).read_record().best_epoch == RunFolder(whole).read_record().best_epoch


@pytest.mark.parametrize(("method", "kills"), [("fas", 1), slow("fas", 5), slow("group_dro", 5)])
def test_training_killed_at_random_moments_and_in_saves_ends_as_if_undisturbed(method, kills, tiny, tmp_path):
    flags = tiny | {"method": method, "epochs": 3, "cache_dir": tmp_path / "cache"}
    attempt(train, flags | {"output_dir": tmp_path / "whole"})
    _, seconds = attempt(train, flags | {"output_dir": tmp_path / "timed"})
    rng, codes = np.random.default_rng([0, len(method)]), []
    # A run saves 3 files at its start, 2 in each epoch and 6 at its end.
    moments = [{"after": share * seconds} for share in rng.uniform(0.3, 0.95, kills)]
    moments += [{"in_save": save} for save in rng.choice(15, kills, replace=False)]
    for number, moment in enumerate(moments):
        run = flags["output_dir"] = tmp_path / str(number)
        codes.append(attempt(train, flags, **moment)[0])
        assert attempt(train, flags)[0] == 0
        assert_same_run(run, tmp_path / "whole")
        assert [event.step for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("val_auc")] == [
            1,
            2,
            3,
        ]
        assert not list(run.rglob(".partial*"))
    assert codes[kills:] == [-signal.SIGKILL] * kills


@pytest.mark.parametrize("kills", [2, slow(20)])
def test_a_cache_that_is_killed_gives_the_same_run(kills, tiny, tmp_path):
    attempt(train, tiny | {"output_dir": tmp_path / "whole", "cache": False})
    flags = tiny | {"output_dir": tmp_path / "run", "cache_dir": tmp_path / "cache"}
    for save in np.random.default_rng(0).integers(0, 6, kills):
        assert attempt(train, flags, in_save=save)[0] == -signal.SIGKILL
    assert 0 < len(list((tmp_path / "cache").rglob("[!.]*.npy"))) < 120
    assert attempt(train, flags)[0] == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("kills", [4, slow(20)])
def test_a_study_that_is_killed_gives_the_same_tables(kills, tiny, tmp_path):
    settings = {key: tiny[key] for key in ("pretrained", "image_size", "epochs")}
    content = {
        "settings": settings | {"manifest": str(tiny["manifest"]), "frozen": True},
        "backbones": tiny["backbone"],
    }
    content |= {"methods": ["plain", "fas"], "attributes": ["group"], "seeds": [0, 1], "replicates": 50, "umap": False}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(content))
    whole, cut = (["study", str(tmp_path / "s.yaml"), "--workers", "1", "--out", str(tmp_path / out)] for out in "ab")
    code, seconds = attempt(study, whole)
    rng = np.random.default_rng(0)
    moments = [
        moment
        for _ in range(kills // 2)
        for moment in ({"in_save": rng.integers(8)}, {"after": rng.uniform(0.1, 0.3) * seconds})
    ]
    codes = [attempt(study, cut, **moment)[0] for moment in moments]
    assert code == attempt(study, cut)[0] == 0
    assert set(codes) <= {0, -signal.SIGKILL} and codes.count(-signal.SIGKILL) >= kills // 2
    for name in ("results.csv", "comparisons.csv"):
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()


@pytest.fixture
def own_copy(tiny, tmp_path):
    """The flags of a run on pictures that the test may change, and its table."""
    rows = pd.read_csv(tiny["manifest"], dtype=str)
    for name in rows["image"]:
        shutil.copy(tiny["manifest"].parent / name, tmp_path)
    rows.to_csv(tmp_path / "m.csv", index=False)
    return tiny | {"manifest": tmp_path / "m.csv", "output_dir": tmp_path / "run", "cache_dir": None}, rows


def after_first_epoch(monkeypatch, action):
    save = epochs.EpochKeeper._save
    monkeypatch.setattr(epochs.EpochKeeper, "_save", lambda keeper, run: (save(keeper, run), keeper.wait(), action()))


def epochs_kept(run):
    return len(torch.load(run / "checkpoint.pt")["history"])


@pytest.mark.parametrize(("split", "workers"), [("train", 0), ("train", 1), ("val", 0)])
def test_an_image_that_turns_unreadable_stops_the_run(split, workers, own_copy, tmp_path, monkeypatch):
    flags, rows = own_copy
    flags |= {"num_workers": workers, "batch_size": 36}
    image = tmp_path / rows.query("split == @split")["image"].iloc[0]
    content = image.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"{image.name} can no longer be read"):
        after_first_epoch(patch, lambda: image.write_bytes(content[:200]))
        run_config("train", **flags)
    assert epochs_kept(tmp_path / "run") == 1
    image.write_bytes(content)
    run_config("train", **flags)
    assert len(pd.read_csv(tmp_path / "run" / "history.csv")) == 2


def test_a_loss_that_turns_nan_stops_the_run(tiny, tmp_path, monkeypatch):
    def spoil():
        monkeypatch.setattr(torch.nn.BCEWithLogitsLoss, "forward", lambda _, logits, labels: logits * torch.nan)

    after_first_epoch(monkeypatch, spoil)
    with pytest.raises(InputError, match="in epoch 2, the loss turned NaN"):
        run_config("train", output_dir=tmp_path, **tiny)
    assert epochs_kept(tmp_path) == 1
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "checkpoint.pt")["network"].values())


def fill_the_disk(flags):
    """The system then refuses a long write half way, as it does on a full disk."""
    after_first_epoch(pytest.MonkeyPatch(), lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    try:
        run_config("train", **flags)
    except OSError as error:
        (flags["output_dir"] / "message").write_text(str(error))


def test_a_disk_that_takes_no_more_stops_the_run(tiny, tmp_path):
    attempt(fill_the_disk, tiny | {"output_dir": tmp_path})
    assert f"File too large: '{tmp_path / 'checkpoint.pt'}'" in (tmp_path / "message").read_text()
    assert epochs_kept(tmp_path) == 1 and not list(tmp_path.glob(".partial*"))


def test_two_runs_cannot_share_a_folder(tiny, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(InputError, match="Another run is training"):
        run_config("train", output_dir=tmp_path, **tiny)


def test_resuming_with_other_data_says_what_differs(own_copy, tmp_path, monkeypatch):
    flags, rows = own_copy
    interrupt(monkeypatch, **flags)
    before = json.loads((tmp_path / "run" / "run.json").read_text())
    np.save(tmp_path / "other.npy", np.load(tmp_path / rows["image"][3])[::-1])
    for changed, message in [
        (rows.assign(label=rows["label"].mask(rows.index == 0, "1")), r"in the label of rows 2\."),
        (rows.assign(group=rows["group"].mask(rows.index < 2, "minority")), r"in the group of rows 2, 3\."),
        (rows.assign(image=rows["image"].mask(rows.index == 3, "other.npy")), r"in the image of rows 5\."),
        (rows.replace("minority", "rare"), r"its groups \(they were majority, minority\)"),
        (rows[2:], r"number of rows \(it was 120, and is 118\)"),
    ]:
        changed.to_csv(flags["manifest"], index=False)
        with pytest.raises(InputError, match=message):
            run_config("train", **flags)
    assert json.loads((tmp_path / "run" / "run.json").read_text()) == before
