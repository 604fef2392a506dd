"""From a study file to its runs, all checked before the first one starts."""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from monai.bundle import ConfigParser, ConfigWorkflow

from fas_monai.core.errors import InputError, listing, nearest, refusal_in
from fas_monai.core.files import sha256, stamp
from fas_monai.core.shipped import shipped_bundle
from fas_monai.core.text import split_option
from fas_monai.methods import method_flags
from fas_monai.networks import Classifier
from fas_monai.runs import RunFolder
from fas_monai.runs.migrations import studies
from fas_monai.runs.migrations.configs import (
    bundle_origins,
    is_outdated,
    released_bundles,
    upgrade_advice,
    upgraded,
    with_todays_keys,
)
from fas_monai.runs.record import RunRecord
from fas_monai.runs.wiring import stock_config
from fas_monai.tables.manifest import Layout
from fas_monai.tables.tasks.grades import Grades
from fas_monai.training.bundle.overrides import verbatim
from fas_monai.training.settings import TrainSettings, load_plugin_flag
from fas_monai.workflows.study.data import Split, StudyData
from fas_monai.workflows.study.naming import RunIdentity, applies
from fas_monai.workflows.study.spec import Entry, Study

MAX_RUNS = 20_000
_PATHS = [key for key, about in TrainSettings.about().items() if about.private and key != "plugin"]
_NOT_TUNABLE = {"manifest", "dataset_dir", "split_seed", "select_by", "encoding", *asdict(Layout())}


@dataclass(frozen=True)
class Run:
    """`overrides` are the flags for the bundle's `train.json`."""

    name: str
    overrides: dict[str, Any]
    settings: TrainSettings
    folder: RunFolder

    def renamed(self, name: str) -> "Run":
        folder = self.folder.path.with_name(name)
        return Run(name, self.overrides | {"output_dir": str(folder)}, self.settings, RunFolder(folder))

    @property
    def record(self) -> RunRecord:
        """The run's record, which is empty if the run has not begun."""
        return self.folder.read_record() or RunRecord(settings={})

    @property
    def finished(self) -> bool:
        return self.folder.finished and self.folder.predictions.exists() and self.folder.validation.exists()

    @property
    def is_damaged(self) -> bool:
        return self.folder.finished and not self.finished


class Cell(NamedTuple):
    """One row of the report. Its hyperparameters are chosen once, for all its views."""

    backbone: str
    attribute: str
    fraction: float
    method: str
    view: str = ""


class Trial(NamedTuple):
    cell: Cell
    candidate: str
    seed: int
    left_out: str
    run: Run


def _rate_factors() -> Iterator[float]:
    """Factors for the learning rate: 3, 1/3, 9, 1/9, and then ever finer steps between them."""
    for steps in (2**level for level in range(8)):
        yield from (3 ** (sign * step / steps) for step in range(1, 2 * steps + 1) for sign in (1, -1))


class Grid:
    """Raises one error with every fault that it finds. `root` is where the study's relative paths start."""

    def __init__(self, study: Study, root: Path, out: Path) -> None:
        self.study, self.root, self.out = study, root, out
        users_config = root / Path(study.bundle).expanduser() / "configs" / "train.json"
        self.config_file = (
            users_config if users_config.is_file() else shipped_bundle(study.bundle) / "configs" / "train.json"
        )
        self._config = json.loads(self.config_file.read_text(encoding="utf-8"))
        if is_outdated(self._config):
            raise InputError(
                f"An earlier release wrote {self.config_file}. Run: fas-monai upgrade {users_config.parents[1]}"
            )
        for settings in (study.settings, *(method.settings for method in study.methods)):
            load_plugin_flag(self._plugins(settings))
        self.data: dict[str, StudyData] = {}
        self._refused_data: dict[str, InputError] = {}
        self._checked_keys: set[frozenset[str]] = set()
        self.runs: dict[str, Run] = {}
        self._recipes: dict[str, RunIdentity] = {}
        self.trials: list[Trial] = []
        default = Entry(name=self._config["backbone"], settings={})
        self.backbones = study.backbones or [default]
        faults: dict[str, str] = {}
        self._check_size()
        for backbone, attribute, method in product(self.backbones, study.attributes, study.methods):
            try:
                self.trials += self._trials(backbone, attribute, method)
            except (InputError, RuntimeError, KeyError) as error:
                faults.setdefault(str(refusal_in(error) or error), f"{backbone.name}, {attribute}, {method.name}")
        if faults:
            raise InputError("\n".join(["The study cannot start.", *(f"{at}: {text}" for text, at in faults.items())]))
        self._take_earlier_runs(is_shipped=not users_config.is_file())
        refusals = [data.refusal for data in self.data.values() if data.refusal]
        if refusals and not all(run.finished for run in self.runs.values()):
            raise InputError(f"The study cannot start.\n{refusals[0]}")

    def _take_earlier_runs(self, *, is_shipped: bool) -> None:
        if all(run.finished for run in self.runs.values()):
            return
        if is_shipped:
            released = (released_bundles(run_format).get(self.study.bundle) for run_format in (3, 4))
            of_3, of_4 = ([configs["train"]] if configs else [] for configs in released)
        else:
            kept = [json.loads(old.read_bytes()) for old in self.config_file.parent.glob("train.json.old*")]
            # A bundle that was edited after its upgrade is another bundle.
            today = with_todays_keys("train", self._config)
            of_3 = [old for old in kept if is_outdated(old) and upgraded(old, bundle_origins("train"))[0] == today]
            of_4 = [old for old in (self._config, *kept) if with_todays_keys("train", old) == today]
        runs = self.out / "runs"
        # A finished study stays finished, and its report says whose defaults it has. No other mixes old and new ones.
        names = studies.names_of_format_4(self._recipes, runs, of_4, earlier_defaults=True)
        if len(names) < len(self.runs) or not all(RunFolder(runs / name).finished for name in names.values()):
            # Those runs predicted grades without cut points, so their kappa must not be compared with a new run's.
            has_grades = any(run.settings.task == Grades.name for run in self.runs.values())
            names = {} if has_grades else studies.names_of_format_4(self._recipes, runs, of_4)
        self._rename(names or studies.names_of_format_3(self._recipes, runs, of_3))

    def runs_before(self, run_format: int) -> list[Run]:
        """The finished runs of earlier formats."""
        return [run for run in self.runs.values() if run.finished and run.record.format_version < run_format]

    def _rename(self, names: dict[str, str]) -> None:
        runs = {name: run.renamed(names[name]) if name in names else run for name, run in self.runs.items()}
        self.runs = {run.name: run for run in runs.values()}
        self.trials = [trial._replace(run=runs[trial.run.name]) for trial in self.trials]

    def _choices(self, backbone: Entry, method: Entry) -> dict[str, list[Any]]:
        choices = self.study.tune | backbone.tune | method.tune if method.tuned else {}
        tunable = {key: values for key, values in choices.items() if key in method.tune or key not in method.settings}
        return {key: values for key, values in tunable.items() if applies(key, method.settings["method"])}

    def budget(self, backbone: Entry) -> int:
        """How many settings each method tries: as many as the method with the most."""
        return max(math.prod(map(len, self._choices(backbone, method).values())) for method in self.study.methods)

    def _check_size(self) -> None:
        study = self.study
        size = sum(map(self.budget, self.backbones)) * len(study.methods) * len(study.attributes) * len(study.seeds)
        if (size := size * len({1.0, *study.fractions.values}) * (study.folds or 1)) > MAX_RUNS:
            raise InputError(f"The grid has up to {size:,} runs and the limit is {MAX_RUNS:,}. Split the study.")

    def _candidates(self, backbone: Entry, method: Entry, fixed: dict[str, Any]) -> list[dict[str, Any]]:
        choices = self._choices(backbone, method)
        if barred := _NOT_TUNABLE & set(choices):
            raise InputError(f"'{min(barred)}' changes what validation measures, so it cannot be tuned.")
        given = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
        rates = [self._settings(fixed | candidate).learning_rate for candidate in given]
        found = {repr(c | {"learning_rate": rate}): c for c, rate in zip(given, rates, strict=True)}
        # A method with fewer settings spends the rest of its budget on learning rates.
        for factor in _rate_factors():
            for candidate, rate in zip(given, rates, strict=True):
                if not method.tuned or len(found) >= self.budget(backbone):
                    return list(found.values())
                scaled = candidate | {"learning_rate": float(f"{rate * factor:.3g}")}
                found.setdefault(repr(scaled), scaled)
        return list(found.values())

    def fraction_group(self, attribute: str) -> str | None:
        group = self.study.fractions.group
        return group.get(attribute) if isinstance(group, dict) else group

    def _trials(self, backbone: Entry, attribute: str, method: Entry) -> Iterator[Trial]:
        study, group = self.study, self.fraction_group(attribute)
        fixed = {"report": False, **study.settings, **backbone.settings, **method.settings, "attribute": [attribute]}
        cut = method.name in (study.fractions.methods or [method.name]) and (group or not study.fractions.group)
        fractions = sorted({1.0, *(study.fractions.values if cut else ())}, reverse=True)
        for fraction, candidate in product(fractions, self._candidates(backbone, method, fixed)):
            part = {"train_fraction": fraction, "fraction_group": group} if fraction < 1 else {}
            label = ", ".join(f"{key} {value}" for key, value in candidate.items())
            for seed in study.seeds:
                for left_out, run in self._runs(fixed | candidate | part | {"seed": seed}):
                    yield Trial(Cell(backbone.name, attribute, fraction, method.name), label, seed, left_out, run)

    def _plugins(self, flags: dict[str, Any]) -> list[str]:
        return [str(self.root / Path(file).expanduser()) for file in split_option(flags.get("plugin"))]

    def _overrides(self, flags: dict[str, Any]) -> dict[str, Any]:
        paths: dict[str, Any] = {k: str(self.root / Path(str(flags[k])).expanduser()) for k in _PATHS if flags.get(k)}
        paths |= {"plugin": self._plugins(flags)} if flags.get("plugin") else {}
        if (folder := self.root / str(flags.get("backbone"))).is_dir() and "/" in str(flags.get("backbone")):
            paths["backbone"] = str(folder.resolve())
        flags = {"cache_dir": str(self.out / "cache")} | flags | paths
        plain = {*TrainSettings.model_fields, *method_flags()}
        return {key: verbatim(value) if key in plain else value for key, value in flags.items()}

    def _settings(self, flags: dict[str, Any]) -> TrainSettings:
        # With overwrite, an unfinished run in the bundle's default folder does not lend its settings.
        overrides = self._overrides(flags | {"overwrite": True})
        if frozenset(flags) not in self._checked_keys:
            for key in flags:
                if (top := key.replace("::", "#").partition("#")[0]) not in {*self._config, *method_flags()}:
                    hint = nearest(f"fas_{top}" if f"fas_{top}" in self._config else top, self._config)
                    advice = upgrade_advice({"train": self._config}, self.config_file.parents[1])
                    raise InputError(f"The bundle has no key '{key}'.{hint} {advice}".strip())
            logging.getLogger(ConfigWorkflow.__module__).setLevel(logging.ERROR)  # It warns that it keeps no log.
            ConfigWorkflow(str(self.config_file), logging_file=False, workflow_type="train", **overrides).initialize()
            self._checked_keys.add(frozenset(flags))
        parser = ConfigParser(json.loads(json.dumps(self._config)))
        parser.update(overrides)
        return parser.get_parsed_content("settings")

    def _data(self, settings: TrainSettings) -> StudyData:
        assert settings.manifest
        layout = replace(settings.layout(), attribute=self.study.attributes)
        source = (settings.manifest, settings.dataset_dir, layout, settings.split_seed, settings.encoding)
        if (key := repr(source)) not in self.data and key not in self._refused_data:
            try:
                self.data[key] = StudyData(*source, self.study, self.out)
            except InputError as error:
                self._refused_data[key] = error
        if key in self._refused_data:
            raise self._refused_data[key]
        return self.data[key]

    def _runs(self, flags: dict[str, Any]) -> Iterator[tuple[str, Run]]:
        """A run for each fold or site that is left out, or else just one."""
        settings, splits = self._settings(flags), [Split("", "", {}, None)]
        if settings.folds:
            raise InputError("The bundle sets 'folds'. Put it at the top level of the study's file instead.")
        changes: dict[str, Any] = {"save_features": settings.save_features or settings.method in ("plain", "fas")}
        if settings.manifest:
            data, (attribute,) = self._data(settings), settings.attribute
            if settings.fraction_group and not data.has_group(attribute, settings.fraction_group):
                raise InputError(
                    f"'{attribute}' has no group {settings.fraction_group!r}, only {listing(data.groups[attribute])}."
                )
            splits = data.splits
            if not settings.training_method.uses_groups and settings.select_by == "auc" and not settings.fraction_group:
                changes["attribute"] = None  # The attribute then changes nothing, so one run serves them all.
        elif self.study.folds or self.study.outside:
            raise InputError("'folds' and 'outside' need a manifest under settings.")
        elif self.study.attributes != ["group"]:
            raise InputError("Without a manifest under settings, the study runs on phantoms, whose attribute is group.")
        files = [path for path in (settings.weights, Path(settings.backbone)) if path and path.is_absolute()]
        weights: list[Any] = list(map(stamp, files))
        weights += map(sha256, settings.plugin)
        for split in splits:
            recipe = RunIdentity(flags, changes | split.changes, settings.model_dump(mode="json"), split.stamp, weights)
            name = recipe.name(self._config)
            self._recipes.setdefault(name, recipe)
            folder = RunFolder(self.out / "runs" / name)
            overrides = self._overrides(flags | recipe.changes | {"output_dir": str(folder.path)})
            yield split.left_out, self.runs.setdefault(name, Run(name, overrides, settings, folder))

    def check_backbones(self) -> None:
        """Build each network that is still needed, which fetches its weights."""
        waiting = (run for run in self.runs.values() if not run.finished)
        stock = self._config["network_def"] == stock_config()["network_def"]
        needed = [run.settings for run in waiting if stock and "network_def" not in run.overrides]
        for s in {repr((s.backbone, s.pretrained, s.weights, s.image_size, s.volume)): s for s in needed}.values():
            Classifier(s.backbone, s.spatial_dims, bool(s.pretrained), s.weights, design=s.design())
