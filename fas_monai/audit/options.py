"""The options of an audit and of a comparison. The commands' flags and the functions' keywords come from here."""

# ruff: noqa: RUF012 - pydantic copies a default list for each instance.

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from fas_monai.audit.wording import MARGIN
from fas_monai.core.flags import (
    About,
    Count,
    Encoding,
    Flags,
    KnownValues,
    NegativeLabels,
    PatientColumn,
    PositiveLabels,
    Replicates,
    ResamplingSeed,
    UngradableLabels,
    UnknownValues,
    Values,
)
from fas_monai.tables.labels import name_of_finding
from fas_monai.tables.patient_patterns import PatientPattern
from fas_monai.tables.reading import NONE
from fas_monai.tables.units import Unit

NumberOrColumn = Annotated[float | str | None, Field(union_mode="left_to_right")]


class Options(Flags):
    """What `audit` and `compare` share."""

    score: Annotated[
        str,
        About("The column of scores, higher for the positive class. Classes' probabilities, as in p2,p3, are added."),
    ]
    label: Annotated[str, About("The column of true labels.")]
    groups: Annotated[
        Values, About("The attributes: columns (sex), columns cut into bands (age:40:60) or crosses (race+sex).")
    ] = []
    finding: Annotated[
        str | None, About("What the report calls a positive label, such as glaucoma. By default the label names it.")
    ] = None
    patient: PatientColumn = None
    patient_pattern: Annotated[
        PatientPattern | None,
        About("A regular expression whose first group, in the image's file name, is the patient."),
    ] = None
    threshold: Annotated[
        NumberOrColumn, About("A score at or above it is a positive decision. It may name a column of thresholds.")
    ] = None
    decision: Annotated[
        str | None, About("In place of --threshold, a column of the model's own decisions, such as 1 and 0.")
    ] = None
    positive: PositiveLabels = []
    negative: NegativeLabels = []
    ungradable: UngradableLabels = []
    unknown: UnknownValues = []
    known: KnownValues = []
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        About("The rows to use: train, val, test or all. By default they are the test rows, if there is a split."),
    ] = None
    split_column: Annotated[str | None, About("The column that gives the split, if several could be it.")] = None
    unit: Annotated[
        Unit,
        About(
            "What to count: image, eye or patient. The worst image decides, and clearing a patient takes both eyes. "
            "A patient's visits are merged, unless --patient names a column of visits."
        ),
    ] = "image"
    eye: Annotated[
        str | None, About("The column of eyes for --unit, if its name does not say so. With none, each row is an eye.")
    ] = None
    fields: Annotated[
        Count | None,
        About("For --unit, how many gradable images clear an eye. By default one, or two beside a failed one."),
    ] = None
    worse_eye: Annotated[bool, About("The same as --unit patient --eye none: the highest score and label.")] = False
    margin: Annotated[
        float, Field(gt=0, lt=1), About("The smallest gap that matters. An all-clear needs an interval within it.")
    ] = MARGIN
    replicates: Replicates = 2000
    seed: ResamplingSeed = 0
    title: Annotated[str | None, About("The title of the report.")] = None
    encoding: Encoding = None

    @model_validator(mode="after")
    def _one_way_to_count(self) -> Self:
        if self.worse_eye and self.unit != "image":
            raise ValueError("--worse_eye and --unit each say what to count. Pass one of them.")
        if self.decision and self.threshold is not None:
            raise ValueError("--decision and --threshold each say what is positive. Pass one of them.")
        if self.eye and self.worse_eye:
            raise ValueError("--worse_eye takes each row for an eye. To use --eye, pass --unit patient instead.")
        if self.worse_eye:
            self.unit, self.eye = "patient", NONE
        return self

    @model_validator(mode="after")
    def _name_the_finding(self) -> Self:
        self.finding = self.finding or name_of_finding(self.label, self.positive)
        return self


class AuditOptions(Options):
    found_elsewhere = ("score", "label")  # A run's folder knows them.

    sensitivity: Annotated[
        Annotated[float, Field(gt=0, lt=1)] | None,
        About("A floor, such as 0.85. The report adds the threshold at which every group meets it, and its cost."),
    ] = None
    cross: Annotated[bool, About("Also cross each pair of attributes.")] = True


class CompareOptions(Options):
    found_elsewhere = ("score", "label")  # A run's folder knows them.
    of_the_second: ClassVar = ("score_b", "threshold_b", "decision_b")

    id: Annotated[str | None, About("The column that names each row in both tables.")] = None
    score_b: Annotated[str | None, About("The second model's column of scores, if it has another name.")] = None
    threshold_b: Annotated[NumberOrColumn, About("The second model's threshold, if it has its own.")] = None
    decision_b: Annotated[str | None, About("The second model's column of decisions, if it has its own.")] = None
    reader: Annotated[
        str | None,
        About("In place of a second model, the column of a reader's yes, no or ungradable, in either table."),
    ] = None
    # What loss is acceptable is a clinical judgement, so no default can stand for it.
    margin: Annotated[
        Annotated[float, Field(gt=0, lt=1)] | None,
        About(
            "Against a reader, the largest acceptable loss of sensitivity or specificity, such as 0.05. Without it, "
            f"non-inferiority is not tested. For two models, the smallest difference that matters, or else {MARGIN}."
        ),
    ] = None  # type: ignore[assignment]
    names: Annotated[
        Values, About("What to call the two, in the tables' order, such as old,new. By default their files name them.")
    ] = []

    @model_validator(mode="after")
    def _two_names(self) -> Self:
        if self.names and not len(self.names) == len(set(self.names)) == 2:
            raise ValueError("--names takes two different names, such as old,new.")
        return self

    @property
    def of_each(self) -> tuple[Self, Self]:
        """The options with which to read the first table, and the second."""
        of_b: dict[str, object] = {"score": self.score_b or self.score}
        if self.threshold_b is not None or self.decision_b:
            of_b |= {"threshold": self.threshold_b, "decision": self.decision_b}
        return self, self.model_copy(update=of_b)
