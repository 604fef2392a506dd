"""The study file."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fas_monai.core.errors import InputError, nearest
from fas_monai.core.flags import Replicates, Seed, Values
from fas_monai.methods import METHODS

FORMAT_VERSION = 1
_FAS_MODES = {f"fas_{mode}": {"method": "fas", "fas_mode": mode} for mode in ("error", "divergence", "released")}
_AXES = {"backbone": "backbones", "method": "methods", "attribute": "attributes", "seed": "seeds"}
_AXES |= {"train_fraction": "fractions", "fraction_group": "fractions", "output_dir": "--out", "overwrite": "--out"}
_AXES |= dict.fromkeys(("folds", "fold"), "folds at the top level of the file")

Listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Choices = dict[str, Annotated[list[Any], Listed, Field(min_length=1)]]


class _Strict(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, extra="forbid")


class Entry(_Strict):
    """A backbone or a method, under the name that the report gives it."""

    name: str
    settings: dict[str, Any]
    tune: Choices = {}
    tuned: bool = True


def _entry(key: str) -> BeforeValidator:
    def read(value: Any) -> Any:
        settings = dict(value) if isinstance(value, dict) else {key: value}
        if not isinstance(settings.get(key), str):
            raise ValueError(f"give a name, or a mapping with the key '{key}'")
        parts = {part: settings.pop(part) for part in ("name", "tune", "tuned") if part in settings}
        name = settings[key]
        if key == "method":
            settings |= _FAS_MODES.get(
                name.casefold(), {"method": name.casefold() if name.casefold() in METHODS else name}
            )
        return {"name": name, **parts, "settings": settings}

    return BeforeValidator(read)


class Fractions(_Strict):
    values: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Listed] = []
    group: str | dict[str, str] | None = None
    methods: Values = []


class Study(_Strict):
    format_version: Annotated[int, Field(le=FORMAT_VERSION)] = FORMAT_VERSION
    title: str = "Study"
    note: str = ""
    bundle: str = "fundus_resnet_fas"
    settings: dict[str, Any] = {}
    backbones: Annotated[list[Annotated[Entry, _entry("backbone")]], Listed] = []
    methods: Annotated[list[Annotated[Entry, _entry("method")]], Listed, Field(min_length=1)]
    attributes: Annotated[Values, Field(min_length=1)]
    seeds: Annotated[list[Seed], Listed, Field(min_length=1)] = [0]
    fractions: Annotated[Fractions, BeforeValidator(lambda v: v if isinstance(v, dict) else {"values": v})] = (
        Fractions()
    )
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    outside: Annotated[str, Field(min_length=1)] | None = None
    tune: Choices = {}
    replicates: Replicates = 2000
    umap: bool = True

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        methods = [entry.name for entry in self.methods]
        axes: dict[str, list] = {"backbones": [entry.name for entry in self.backbones], "methods": methods}
        axes |= {"attributes": self.attributes, "seeds": self.seeds}
        for axis, values in axes.items():
            if twice := [value for value, times in Counter(values).items() if times > 1]:
                raise ValueError(f"{axis} has {twice[0]!r} twice")
        given = [*self.settings, *self.tune, *(key for entry in self.backbones + self.methods for key in entry.tune)]
        given += [key for entry in self.backbones for key in entry.settings if key != "backbone"]
        given += [key for entry in self.methods for key in entry.settings if key != "method"]
        if taken := [key for key in given if key in _AXES]:
            raise ValueError(f"the study sets '{taken[0]}' itself: use {_AXES[taken[0]]}")
        if "outside" in given:
            raise ValueError("'outside' is no key of a bundle: put it at the top level of the file")
        if self.folds and self.outside:
            raise ValueError("folds and outside each say which rows are tested: make a study for each")
        if strangers := [name for name in self.fractions.methods if name not in methods]:
            raise ValueError(f"fractions names the method {strangers[0]!r}, which is not in methods")
        if isinstance(self.fractions.group, dict) and (extra := set(self.fractions.group) - set(self.attributes)):
            raise ValueError(f"fractions names the attribute {min(extra)!r}, which is not in attributes")
        if not all(entry.tuned for entry in self.backbones):
            raise ValueError("'tuned' belongs to a method, not to a backbone")
        return self


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        """YAML would keep the last of two equal keys in silence."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_study(path: Path) -> Study:
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must be a mapping, with the keys methods and attributes at least.")
    try:
        return Study.model_validate(content)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            where, text = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "extra_forbidden":
                hint = nearest(str(fault["loc"][-1]), [*Study.model_fields, *Fractions.model_fields])
                text = f"there is no such key.{hint or ' A key of the bundle goes under settings.'}"
            faults.append(f"  {where}: {text}" if where else f"  {text}")
        raise InputError("\n".join([f"{path} is not a valid study:", *faults])) from None
