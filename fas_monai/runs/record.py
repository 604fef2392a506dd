"""A run's `run.json`. Every command reads and writes it through `RunRecord`."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fas_monai.core.errors import InputError
from fas_monai.core.files import write_text
from fas_monai.images.kinds import has_eyes
from fas_monai.runs.group_thresholds import GroupThresholds
from fas_monai.runs.leakage import Leakage
from fas_monai.runs.migrations.records import FORMAT_VERSION, migrate
from fas_monai.runs.threshold_basis import ThresholdBasis
from fas_monai.tables.manifest import Layout
from fas_monai.tables.tasks import Task


class _Validated(BaseModel):
    model_config = ConfigDict(validate_assignment=True)


class Label(_Validated):
    """The label's column, and its values in each class. An adapted run states whether they are `graded`."""

    column: str
    positive: list[str]
    negative: list[str] | None = None
    graded: bool | None = None


class ExportRecord(_Validated):
    """With `history_unknown`, the export lacks the digests of some of its training images."""

    name: str
    version: str
    weights_sha256: str
    history_unknown: bool = False


class AdaptationRecord(_Validated):
    """The last of the `times` that the model was adapted. `weights_sha256` is of the model before it."""

    times: int
    weights_sha256: str
    trained_with: list[str]
    history_unknown: bool = False
    patients: int
    positive_patients: int
    negative_patients: int
    strength: float
    cross_fitted: bool
    unfitted: list[str]
    unseparated: list[str] = []
    unpromised_groups: int = 0
    label: Label


class MemberRecord(_Validated):
    """One network of an ensemble."""

    seed: int
    best_epoch: int


class RunRecord(_Validated):
    """It fills as the run goes on. `format_version` is that of its writer, and the fields are in today's form."""

    format_version: int = FORMAT_VERSION
    finished: bool = False
    synthetic: bool = False

    # What was asked for. `settings` has the flags of `TrainSettings` and of the method, and `plugins` their digests.
    settings: dict[str, Any]
    config: dict[str, Any] = {}
    plugins: list[str] = []
    versions: dict[str, str] = {}
    device: str = ""
    processes: int = 1

    # The model. `preprocessing`, and the `network` of a user's own, are descriptions for `core.components`.
    preprocessing: dict[str, Any] | list[Any] | None = None
    input_shape: list[int] = []
    network: dict[str, Any] | None = None
    design: dict[str, Any] = {}
    wraps_network: bool = False
    balances_classes: bool = False

    # The data. `statuses` counts each split's images by their status, and `appearance` is for admission.
    label: Label | None = None
    groups: list[str] = []
    train_images: dict[str, Any] = {}
    statuses: dict[str, dict[str, int]] = {}
    appearance: dict[str, Any] = {}
    orientation: dict[str, list[bool]] | None = None
    data_fingerprint: str = ""
    rows_fingerprint: str = ""
    seen_salt: str = ""
    leakage: Leakage | None = None

    # The results. `threshold` is the main finding's, and `thresholds` has one for each output.
    # With `group_thresholds`, these are the lowest, which a patient of unknown group gets.
    best_epoch: int | None = None  # An ensemble has none: each of its `members` has its own.
    members: list[MemberRecord] = []
    val_auc: float | None = None
    calibration: dict[str, float | list[float]] = {}
    threshold: float | None = None
    thresholds: list[float] = []
    cut_points: list[float] = []
    group_thresholds: GroupThresholds | None = None
    threshold_chosen_on: ThresholdBasis | None = None
    costs: dict[str, int | float] = {}
    notes: list[str] = []
    cautions: list[str] = []

    # What became of it. `reference` has the statistics against which `monitor` looks for drift.
    adaptation: AdaptationRecord | None = None
    export: ExportRecord | None = None
    reference: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """The record of any release, or None if there is no such file."""
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            version = int(stored["format_version"])
            record = cls.model_validate(migrate(stored)) if version <= FORMAT_VERSION else None
        except ValidationError as error:
            field = ".".join(map(str, (fault := error.errors()[0])["loc"]))
            raise InputError(f"{path} is not the record of a fas_monai run ({field}: {fault['msg']}).") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not the record of a fas_monai run.") from error
        if record is None:
            raise InputError(f"{path} has format {version} and this release reads {FORMAT_VERSION}: upgrade.")
        return record

    def write(self, path: Path) -> None:
        fields = self.model_dump(mode="json", exclude_unset=True, exclude={"format_version"})
        text = json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2, ensure_ascii=False)
        write_text(path, text + "\n")

    def update(self, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(self, name, value)

    @property
    def layout(self) -> Layout:
        return Layout.of(self.settings, has_eyes(self.settings.get("image_kind")))

    @property
    def task(self) -> Task:
        return self.layout.make_task()

    @property
    def threshold_basis(self) -> ThresholdBasis | None:
        """None unless the model scores volumes by their highest B-scan, which a choice among classes does not have."""
        if self.settings.get("image_kind") != "bscan" or self.task.is_exclusive:
            return None
        return self.threshold_chosen_on or ThresholdBasis.of([1])

    @property
    def has_folds(self) -> bool:
        """Whether it is the record of a whole cross-validation, which has no model of its own."""
        return bool(self.settings.get("folds") and not self.settings.get("fold"))

    @property
    def has_contact_sheet(self) -> bool:
        return bool(self.leakage and self.leakage.contact_sheet)

    @property
    def states_orientation(self) -> bool:
        """A run of formats 1 to 3 does not. `orientation` is None for a model that reads NIfTI by its affine."""
        return "orientation" in self.model_fields_set

    @property
    def stores_decisions(self) -> bool:
        """Whether its predictions have the column `decision` where a threshold cannot give it, as from format 5 on."""
        return self.format_version >= 5

    @property
    def network_name(self) -> str:
        return self.network["_target_"] if self.network else self.settings["backbone"]
