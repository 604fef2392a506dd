"""What earlier releases stored, as `released/make.py` wrote it."""

import json
import re
import shutil
import tarfile
from itertools import product
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from conftest import config, run_config, slow
from monai.bundle import ConfigParser, create_workflow, run
from scipy.special import expit

from fas_monai import FASLossWrapper, InputError
from fas_monai.core.errors import refusal_in
from fas_monai.core.shipped import BUNDLES, shipped_config
from fas_monai.runs import RunFolder, TrainedModel
from fas_monai.runs.migrations import studies
from fas_monai.runs.migrations.configs import released_bundles
from fas_monai.runs.migrations.records import FORMAT_VERSION, migrate
from fas_monai.runs.wiring import stock_config, user_wiring
from fas_monai.training.settings import TrainSettings
from fas_monai.workflows.study.grid import Grid
from fas_monai.workflows.study.spec import Study
from tests.released.make import FLAGS, ROOT, thin_weights

FORMATS = sorted(path.name.partition(".")[0] for path in Path(__file__).with_name("released").glob("format*.tar.xz"))
QUICK_TO_CONTINUE = [("format2", "today's"), ("format3", "upgraded"), ("format4", "stored")]


def unpack(name, root):
    with tarfile.open(Path(__file__).with_name("released") / f"{name}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    for path in root.glob("*/run.json"):
        path.write_text(path.read_text().replace(ROOT, json.dumps(str(root))[1:-1]))
    return root


@pytest.fixture(scope="module", params=FORMATS)
def stored(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("released"))


def scores(path):
    return pd.read_csv(path, index_col="image")["probability"]


def test_todays_format_is_stored():
    assert f"format{FORMAT_VERSION}" in FORMATS


@pytest.mark.parametrize("folder", ["run", "export"])
def test_a_stored_model_gives_the_stored_probabilities(folder, stored):
    expected = scores(stored / "run" / "predictions.csv").dropna()[::4]
    results = TrainedModel(stored / folder).predict([stored / name for name in expected.index])
    assert expected.std() > 0.01
    assert [expit(result.logits[0]) for result in results] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.slow
def test_a_run_and_its_export_give_the_stored_probabilities(stored, command, tmp_path):
    expected = scores(stored / "run" / "predictions.csv")
    assert expected.std() > 0.01
    if json.loads((stored / "run" / "run.json").read_text())["format_version"] < 4:  # Its finding was only assumed.
        with pytest.raises(SystemExit, match="--finding"):
            command("export", stored / "run", "--out", tmp_path / "again")
    command("export", stored / "run", "--out", tmp_path / "again", "--finding", "synthetic stripes")
    command("upgrade", shutil.copytree(stored / "export", tmp_path / "export"))
    today = {"config_file": config("fundus_resnet_fas", "inference"), "output_dir": str(stored / "run")}
    exports = [
        {"config_file": str(path / "configs" / "inference.json")} for path in (tmp_path / "export", tmp_path / "again")
    ]
    for flags in (today, *exports):
        run(**flags, manifest=str(stored / "manifest.csv"), predictions=str(tmp_path / "p.csv"), device="cpu")
        assert scores(tmp_path / "p.csv")[expected.index].to_numpy() == pytest.approx(expected, abs=1e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("archive", "bundle"),
    [
        (archive, bundle) if (archive, bundle) in QUICK_TO_CONTINUE else slow(archive, bundle)
        for archive, bundle in product(FORMATS, ["stored", "upgraded", "today's"])
        if bundle != "stored" or archive >= "format4"  # Earlier configs run only after an upgrade.
    ],
)
def test_an_unfinished_run_continues(archive, bundle, command, tmp_path):
    stored = unpack(archive, tmp_path)
    folder = stored / "unfinished"
    first_epoch = torch.load(folder / "checkpoint.pt")["history"][0]
    if bundle == "upgraded":
        command("upgrade", stored / "bundle")
    file = config("fundus_resnet_fas", "train") if bundle == "today's" else stored / "bundle" / "configs" / "train.json"
    paths = {"manifest": stored / "manifest.csv", "weights": stored / "start.pt", "output_dir": folder}
    began = json.loads((folder / "run.json").read_text())["settings"]
    flags = FLAGS | {key: str(path) for key, path in paths.items()}
    if json.loads((folder / "run.json").read_text())["format_version"] < 3:
        with pytest.raises(InputError, match="Finish it with the release that began it"):
            run_config("train", **flags)
        return
    workflow = create_workflow(config_file=str(file), report=False, **flags)
    try:
        workflow.run()
    except RuntimeError as error:
        is_of_pixels = re.search(r"differs in the image of rows [^;]*$", str(refusal_in(error)))
        if is_of_pixels and torch.backends.cpu.get_cpu_capability() != "AVX2":
            pytest.skip("The stored digests are of images prepared with AVX2, and this CPU rounds them otherwise.")
        raise
    fas, ended = (
        workflow.parser.get_parsed_content("train#loss_function"),
        json.loads((folder / "run.json").read_text())["settings"],
    )
    assert fas.beta_step == ended["fas_beta_step"] == began["fas_beta_step"]
    assert fas.beta_bound == ended["fas_beta_bound"] == began["fas_beta_bound"]
    assert fas.budget == ended["fas_budget"] == began.get("fas_budget", 1)
    assert fas.balance == ended["fas_balance"] == began.get("fas_balance", False)
    assert fas.c == began["fas_c"]
    assert (fas.offsets, fas.excess) == (began.get("fas_offsets", False), began.get("fas_excess", False))
    history = pd.read_csv(folder / "history.csv")
    assert len(history) == 2 and history.iloc[0].dropna().to_dict() == pytest.approx(first_epoch)
    assert TrainedModel(folder).finished


def test_the_state_of_a_stored_loss_loads_and_trains_on(stored):
    state = torch.load(stored / "unfinished" / "checkpoint.pt")["loss"]
    fas = FASLossWrapper(torch.nn.BCEWithLogitsLoss(reduction="none"), 2, len(state["past_loss"]))
    fas.load_state_dict(state)
    assert fas.beta.any() and torch.equal(fas.beta, state["beta"]) and torch.equal(fas.past_loss, state["past_loss"])
    assert fas.group_error.isfinite().all() and fas(torch.zeros(2), torch.ones(2), [0, 1], [0, 1]).isfinite()


@pytest.fixture
def old_bundle(tmp_path):
    (tmp_path / "bundle" / "configs").mkdir(parents=True)
    for name, content in released_bundles(3)["fundus_resnet_fas"].items():
        (tmp_path / "bundle" / "configs" / f"{name}.json").write_text(json.dumps(content))
    return tmp_path / "bundle" / "configs"


def edit(path, changes):
    parser = ConfigParser(json.loads(path.read_text()))
    parser.update(changes)
    path.write_text(json.dumps(parser.get()))
    return path.read_bytes()


def test_an_upgrade_keeps_the_users_values_and_the_old_files(old_bundle, tiny, command, tmp_path):
    file = old_bundle / "train.json"
    changes = {"seed": 5, "fas_c": 0.25, "momentum": 0.8, "prepare#preprocess": "colour", "lr_scheduler#pct_start": 0.3}
    changes["optimizer"] = {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "momentum": "@momentum"}
    changes |= {"sample_loss#pos_weight": "$torch.tensor([2.0])", "fas#tau": 3}
    changes["train#handlers"] = [
        *json.loads(file.read_text())["train"]["handlers"],
        {"_target_": "StatsHandler", "iteration_log": False},
    ]
    before = edit(file, changes)
    with pytest.raises(SystemExit, match="fas-monai upgrade"):
        run(config_file=str(file))
    for _ in range(2):
        command("upgrade", old_bundle.parent)
    assert [path.read_bytes() for path in old_bundle.glob("train.json.old*")] == [before]
    workflow = create_workflow(config_file=str(file), output_dir=str(tmp_path / "run"), device="cpu", **tiny)
    workflow.run()
    part, record = workflow.parser.get_parsed_content, TrainedModel(tmp_path / "run").record
    fas = part("train#loss_function")
    assert (fas.loss.pos_weight, fas.c, fas.tau, fas.beta_bound, record.settings["seed"]) == (2, 0.25, 3, 6, 5)
    assert part("optimizer").defaults["momentum"] == 0.8 and part("lr_scheduler#pct_start") == 0.3
    assert record.preprocessing["transforms"][1]["preprocess"] == "colour"
    assert (
        type(part("train#handlers")[-1]).__name__ == "StatsHandler" and json.loads(file.read_text())["finding"] is None
    )


@pytest.fixture
def format_4(tmp_path):
    return unpack("format4", tmp_path)


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_the_own_configs_of_an_export_and_a_bundle_of_format_4_run(is_upgraded, format_4, command):
    expected, manifest = scores(format_4 / "run" / "predictions.csv"), format_4 / "tested.csv"
    pd.read_csv(format_4 / "manifest.csv").query("split == 'test'").to_csv(manifest, index=False)
    for folder, model in (("export", {}), ("bundle", {"output_dir": str(format_4 / "run")})):
        configs, out = format_4 / folder / "configs", format_4 / f"{folder}_out"
        if is_upgraded:
            command("upgrade", configs.parent)
        assert ("fas_monai.bundle.start" in (configs / "inference.json").read_text()) != is_upgraded
        flags = model | {"manifest": str(manifest), "device": "cpu"}
        run(config_file=str(configs / "evaluate.json"), eval_dir=str(out), replicates=20, **flags)
        run(config_file=str(configs / "inference.json"), predictions=str(out / "inferred.csv"), **flags)
        for name in ("predictions.csv", "inferred.csv"):
            assert scores(out / name)[expected.index].to_numpy() == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_an_overlay_that_names_a_moved_class_is_the_same_change_on_either_release_of_a_bundle():
    def wiring(bundle, size):
        step = {"_target_": "fas_monai.transforms.PrepareRetinad", "keys": "image", "size": size}
        return user_wiring(bundle | {"preprocessing": {"_target_": "Compose", "transforms": [step]}})

    began = wiring(released_bundles(4)["fundus_resnet_fas"]["train"], 32)
    assert began == wiring(stock_config(), 32)
    assert began != wiring(stock_config(), 64)


def test_an_unfinished_run_of_format_4_notices_a_changed_label(format_4):
    rows = pd.read_csv(format_4 / "manifest.csv")
    rows.assign(label=rows["label"] ^ (rows.index == 3)).to_csv(format_4 / "manifest.csv", index=False)
    with pytest.raises(InputError, match=r"the label of rows 5\b"):
        run_config("train", output_dir=format_4 / "unfinished")


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"threshold": "high"}, "threshold"),
        ({"groups": "majority"}, "groups"),
        ({"finished": "nearly"}, "finished"),
        ({"label": {"column": "label", "positive": 1}}, "label.positive"),
    ],
)
def test_a_record_with_a_field_of_the_wrong_type_is_refused_by_its_name(changes, field, format_4, command):
    path = format_4 / "run" / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    for name in ("audit", "export"):
        with pytest.raises(SystemExit, match=rf"run\.json.*\({field}: "):
            command(name, path.parent, "--out", format_4 / "out")
    assert not (format_4 / "out").exists()


def test_a_bundle_of_format_4_gets_the_later_flags_and_keeps_every_edit(format_4, tiny, command, capsys):
    file, changes = format_4 / "bundle" / "configs" / "train.json", {"seed": 5, "loss": "$torch.nn.BCEWithLogitsLoss()"}
    assert json.loads(file.read_text()) == released_bundles(4)["fundus_resnet_fas"]["train"]
    before = edit(file, changes)
    flags = tiny | {"manifest": str(tiny["manifest"]), "output_dir": str(format_4 / "new"), "device": "cpu"}
    flags |= {"method": "plain", "patient_column": "patient", "patient_pattern": r"^(\d+)"}
    with pytest.raises(RuntimeError) as raised:
        run(config_file=str(file), **flags)
    assert f"run: fas-monai upgrade {format_4 / 'bundle'}" in str(refusal_in(raised.value))
    for _ in range(2):
        command("upgrade", format_4 / "bundle")
    assert capsys.readouterr().out.endswith("are up to date.\n")
    assert [path.read_bytes() for path in file.parent.glob("train.json.old*")] == [before]
    assert json.loads(file.read_text()) == shipped_config("fundus_resnet_fas", "train") | changes
    run(config_file=str(file), **flags)
    assert TrainedModel(format_4 / "new").settings["patient_pattern"] == flags["patient_pattern"]


def test_an_export_of_format_4_gets_the_later_flags_and_still_finds_its_model(format_4, command):
    file = format_4 / "export" / "configs" / "evaluate.json"
    before = json.loads(file.read_text())
    command("upgrade", format_4 / "export")
    after, kept = json.loads(file.read_text()), ("name", "backbone", "output_dir")
    assert "patient_pattern" in after.keys() - before.keys()
    assert [after[key] for key in kept] == [before[key] for key in kept]


def test_an_upgrade_leaves_a_config_of_today_as_it_is(command, tmp_path):
    command("bundle", "oct_densenet_fas", "--out", tmp_path / "bundle")
    before = edit(file := tmp_path / "bundle" / "configs" / "train.json", {"fields": 2, "epochs": 3})
    command("upgrade", tmp_path / "bundle")
    assert file.read_bytes() == before and not list(file.parent.glob("*.old"))


def test_an_upgrade_names_the_changes_that_it_cannot_keep(old_bundle, command, tmp_path):
    edit(old_bundle / "train.json", {"test#dataloader#batch_size": 1, "weight_decay": "$len(@cached.transforms)"})
    with pytest.raises(SystemExit, match=r"'weight_decay' of train.json, 'test#dataloader#batch_size' of train.json\."):
        command("upgrade", old_bundle.parent)
    assert json.loads((old_bundle / "train.json").read_text()) == shipped_config("fundus_resnet_fas", "train")
    with pytest.raises(SystemExit, match="holds no configs"):
        command("upgrade", tmp_path)


def test_a_released_run_is_never_scored_with_other_preprocessing_than_its_own(stored):
    record = json.loads((stored / "run" / "run.json").read_text())
    if "prepare" in record["config"]:
        record["config"]["prepare"]["preprocess"] = "colour"
        assert migrate(record)["preprocessing"]["transforms"][1]["preprocess"] == "colour"
        record["config"]["prepare"] = {"_target_": "Resized"}
    else:
        record["preprocessing"] = None
    with pytest.raises(InputError, match="a 'prepare' of its own"):
        TrainedModel(stored / "run").reader(migrate(record)["preprocessing"])


def means_of(folder, metrics):
    rows = pd.read_csv(folder / "out" / "results.csv")
    return rows.loc[rows["metric"].isin(metrics), "mean"].tolist()


def test_a_study_that_a_release_finished_trains_nothing(old_bundle, command, tmp_path, capsys):
    """The archive has the records and the predictions of that release's study on synthetic phantoms."""
    unpack("study1", tmp_path)
    then = pd.read_csv(tmp_path / "out" / "results.csv")
    command("study", tmp_path / "study.yaml", "--out", tmp_path / "out")
    assert "4 runs, and 0 are still to do" in capsys.readouterr().out
    assert means_of(tmp_path, then["metric"]) == pytest.approx(then["mean"].tolist())
    text = (tmp_path / "study.yaml").read_text()
    (tmp_path / "study.yaml").write_text(f"{text}bundle: bundle\n")
    command("upgrade", old_bundle.parent)
    for changes, waiting in (({}, 0), ({"augment": []}, 4)):
        edit(old_bundle / "train.json", changes)
        command("study", tmp_path / "study.yaml", "--out", tmp_path / "out", "--dry_run")
        assert f"4 runs, and {waiting} are still to do" in capsys.readouterr().out
    for changed in (text.replace("hidden: 4", "hidden: 8"), text.replace("hidden: 4, ", "")):
        (tmp_path / "study.yaml").write_text(changed)
        command("study", tmp_path / "study.yaml", "--out", tmp_path / "out", "--dry_run")
        assert "4 runs, and 4 are still to do" in capsys.readouterr().out


def test_a_study_of_format_4_keeps_its_runs_though_flags_were_added(command, tmp_path, capsys):
    """The archive has the records and the predictions of that release's study on synthetic phantoms."""
    unpack("study2", tmp_path)
    study, text = tmp_path / "study.yaml", (tmp_path / "study.yaml").read_text()
    then = pd.read_csv(tmp_path / "out" / "results.csv")
    command("study", study, "--out", tmp_path / "out")
    said = capsys.readouterr().out
    assert "2 runs, and 0 are still to do" in said and "An earlier release trained these runs" in said
    assert means_of(tmp_path, then["metric"]) == pytest.approx(then["mean"].tolist())
    (own := tmp_path / "bundle" / "configs").mkdir(parents=True)
    for name, content in released_bundles(4)["fundus_resnet_fas"].items():
        (own / f"{name}.json").write_text(json.dumps(content))
    study.write_text(f"{text.replace('hidden: 4', 'hidden: 4, fields: 2')}bundle: bundle\n")
    with pytest.raises(SystemExit, match=r"no key 'fields'.*fas-monai upgrade"):
        command("study", study, "--out", tmp_path / "out", "--dry_run")
    study.write_text(f"{text}bundle: bundle\nseeds: [0, 1]\n")  # The copy goes on with its own rule of FAS.
    command("study", study, "--out", tmp_path / "out", "--dry_run")
    assert "4 runs, and 2 are still to do" in capsys.readouterr().out
    command("upgrade", own.parent)
    earlier_fas = "fas_c: 0.5, fas_offsets: false, fas_excess: false"
    for changed, counts in (
        (f"{text}bundle: bundle\n", "2 runs, and 0"),
        (f"{text}seeds: [0, 1]\n", "4 runs, and 3"),  # The stored run of FAS is of another rule than a new one.
        (f"{text.replace('hidden: 4', f'hidden: 4, {earlier_fas}')}seeds: [0, 1]\n", "4 runs, and 2"),
        (text.replace("hidden: 4", "hidden: 4, fas_offsets: true"), "2 runs, and 1"),
        (text.replace("hidden: 4", "hidden: 4, fields: 2"), "2 runs, and 2"),
    ):
        study.write_text(changed)
        command("study", study, "--out", tmp_path / "out", "--dry_run")
        assert f"{counts} are still to do" in capsys.readouterr().out


def finish(folder, run_format):
    folder.path.mkdir(parents=True)
    folder.predictions.touch(), folder.validation.touch()
    record = {"format_version": run_format, "finished": True, "settings": {"method": "plain"}, "preprocessing": None}
    folder.record.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("task", "run_format", "is_kept"), [("grades", 4, False), ("binary", 4, True), ("grades", FORMAT_VERSION, True)]
)
def test_a_study_of_grades_never_mixes_runs_with_and_without_cut_points(task, run_format, is_kept, pictures, tmp_path):
    def grid(*seeds):
        settings = {"manifest": str(pictures), "task": task, "positive": 1}
        study = Study(settings=settings, methods="plain", attributes="group", seeds=list(seeds))
        return Grid(study, tmp_path, tmp_path)

    ((name, identity),) = grid(0)._recipes.items()
    if run_format == 4:
        name = studies._name_in_format_4(identity, released_bundles(4)["fundus_resnet_fas"]["train"])
    finish(RunFolder(tmp_path / "runs" / name), run_format)
    assert list(grid(0).runs) == [name] and (name in grid(0, 1).runs) == is_kept


def test_a_class_that_a_release_moves_renames_no_run_and_a_users_edit_does(command, tmp_path, monkeypatch):
    def names():
        return set(Grid(Study(bundle="bundle", methods=["plain", "fas"], attributes="group"), tmp_path, tmp_path).runs)

    command("bundle", "fundus_resnet_fas", "--out", tmp_path / "bundle")
    file, before = tmp_path / "bundle" / "configs" / "train.json", names()
    moved = json.loads(edit(file, {"optimizer#_target_": "torch.optim.adamw.AdamW"}))
    assert len(before) == 2 and not names() & before
    monkeypatch.setattr("fas_monai.runs.wiring.shipped_config", lambda *_: moved)  # A release made that change.
    assert names() == before
    edit(file, {"optimizer#amsgrad": True})
    assert not names() & before


@pytest.mark.slow
def test_an_unfinished_run_keeps_its_own_settings_and_ends_as_it_would_have(quick, tmp_path):
    thin_weights(tmp_path / "start.pt")
    flags = {key: quick[key] for key in ("manifest", "attribute", "image_size", "amp")}
    flags |= {"weights": tmp_path / "start.pt", "report": False, "views": 1, "batch_size": 36}
    old = {"epochs": 8, "freeze_early": True, "fas_budget": 1, "fas_balance": False, "seed": 3}
    run_config("train", output_dir=tmp_path / "whole", **flags | old)
    with (
        patch("fas_monai.training.epochs.write_history", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run_config("train", output_dir=tmp_path / "cut", **flags | old)
    with pytest.raises(InputError, match=r"epochs \(it was 8\)"):
        run_config("train", output_dir=tmp_path / "cut", epochs=7, **flags)
    with pytest.raises(InputError, match=r"fas_budget \(it was 1.0\)"):  # A flag counts, even at its default.
        run_config("train", output_dir=tmp_path / "cut", fas_budget=1 / 3, **flags)
    run_config("train", output_dir=tmp_path / "cut")
    for name in ("history.csv", "predictions.csv"):
        assert (tmp_path / "cut" / name).read_text() == (tmp_path / "whole" / name).read_text()


@pytest.mark.parametrize(
    ("flags", "epochs", "freeze_early"),
    [
        ({}, 7, False),
        ({"backbone": "resnet50"}, 8, True),
        ({"frozen": True}, 8, True),
        ({"manifest": None}, 8, True),
    ],
)
def test_only_a_fine_tuned_resnet18_trains_every_layer(flags, epochs, freeze_early, pictures):
    parser = ConfigParser()
    parser.read_config(config("fundus_resnet_fas", "train"))
    parser.update({"manifest": str(pictures), "attribute": "group"} | flags)
    settings = parser.get_parsed_content("settings")
    assert (settings.epochs, settings.freeze_early) == (epochs, freeze_early)


@pytest.mark.parametrize(("value", "spellings"), [(False, ["false", "no", "Off", "N", 0]), (True, ["yes", "on", "1"])])
def test_every_spelling_of_a_flag_gives_one_recipe(value, spellings, pictures):
    def settings(frozen):
        parser = ConfigParser()
        parser.read_config(config("fundus_resnet_fas", "train"))
        parser.update({"manifest": str(pictures), "attribute": "group", "frozen": frozen})
        return parser.get_parsed_content("settings")

    assert all(settings(spelling) == settings(value) for spelling in spellings)


@pytest.mark.parametrize("path", sorted(BUNDLES.glob("*/configs/train.json")), ids=lambda path: path.parts[-3])
def test_no_expression_reads_a_flag_as_it_was_typed(path):
    expressions = " ".join(re.findall(r'"(\$.*?)"', path.read_text()))
    assert set(re.findall(r"@(\w+)", expressions)) & set(TrainSettings.model_fields) == set()
