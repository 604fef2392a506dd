"""The flags of `fas-monai monitor`."""

# ruff: noqa: RUF012 - pydantic copies a default list for each instance.

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fas_monai.core.flags import About, Encoding, Flags, Replicates, ResamplingSeed, ResolvedPath, Values


class MonitorOptions(Flags):
    diagnoses: Annotated[
        ResolvedPath | None,
        About("A CSV or .xlsx file of later diagnoses, with a column study_uid or one of patient ids."),
    ] = None
    label: Annotated[str, About("Its column of diagnoses.")] = "label"
    groups: Annotated[Values, About("Its attributes, as in audit: sex,age:40:60. The device is always one.")] = []
    patient: Annotated[str | None, About("Its column of patient ids, if the name does not say so.")] = None
    date: Annotated[str | None, About("Its column with the date of each diagnosis, if several could be, or none.")] = (
        None
    )
    within: Annotated[int, Field(ge=0), About("The most days from a visit to the diagnosis that judges it.")] = 180
    positive: Annotated[Values, About("The diagnoses that need a referral, if they are not 0 and 1.")] = []
    negative: Annotated[Values, About("Those that need none, if the positive ones leave several.")] = []
    ungradable: Annotated[Values, About("More values that mean that no diagnosis was made.")] = []
    period: Annotated[
        Literal["month", "quarter", "year"], About("The step of the audit over time: month, quarter or year.")
    ] = "quarter"
    encoding: Encoding = None
    replicates: Replicates = 1000
    seed: ResamplingSeed = 0

    @model_validator(mode="after")
    def _has_its_table(self) -> Self:
        if not self.diagnoses and (given := sorted(self.model_fields_set - {"diagnoses"})):
            raise ValueError(f"--{given[0]} is for the audit over time, which needs --diagnoses.")
        return self
