"""What predicts a run's label without the image, as its record keeps it and as its log and its report say it."""

from typing import Literal

from pydantic import BaseModel

from fas_monai.core.errors import listing

Source = Literal["ids", "files", "bytes", "site", "column"]

# Hosmer and Lemeshow's lowest AUC of "acceptable discrimination". A large data set shows far weaker links than this.
STRONG_AUC = 0.7
_MOST_NAMED = 3


class Association(BaseModel):
    """How well one variable predicts one `target`, for everyone or within one `site`. The interval is simultaneous."""

    source: Source
    variable: str
    target: str = ""
    site: str = ""
    auc: float
    low: float
    high: float

    @property
    def beats_chance(self) -> bool:
        return self.low > 0.5

    @property
    def is_warning(self) -> bool:
        """Never for a column other than the site: only its owner knows whether it is a diagnosis or a camera.

        The disease itself moves a file's size, so that must be strong over its whole interval.
        """
        strength = self.low if self.source == "bytes" else self.auc
        return self.beats_chance and strength >= STRONG_AUC and self.source != "column"

    @property
    def name(self) -> str:
        return self.variable + f" at the site {self.site}" * bool(self.site)

    def __str__(self) -> str:
        target = f" for {self.target}" * bool(self.target)
        return f"{self.name} (AUC {self.auc:.2f}{target}, {self.low:.2f} to {self.high:.2f})"


class Leakage(BaseModel):
    """The check of a run's training and validation images.

    Attributes:
        associations: each variable with the target that it predicts best, from the highest lower limit. One within
            a site is kept only if it beats chance.
        tests: the number of AUCs that the intervals allow for.
        contact_sheet: the name of that file in the run's folder, if the run wrote one.
    """

    images: int
    patients: int
    tests: int
    associations: list[Association]
    contact_sheet: str | None = None

    @property
    def found(self) -> list[Association]:
        return [association for association in self.associations if association.beats_chance]

    @property
    def at_chance(self) -> list[str]:
        """The variables that predict nothing anywhere."""
        found = {association.variable for association in self.found}
        return [association.variable for association in self.associations if association.variable not in found]

    @property
    def cautions(self) -> list[str]:
        """One at most, for the report's first screen."""
        if not (warnings := [association for association in self.associations if association.is_warning]):
            return []
        if signs := [association for association in warnings if association.source != "bytes"]:
            cause = "Cases and controls may have been collected apart"
        else:
            cause = "A file's size also follows what the image shows, but cases and controls may have been saved apart"
        return [
            f"The label can be predicted without the image, from {(signs or warnings)[0]}. {cause}, which would "
            "flatter every result. Test the model on another site's images."
        ]

    @property
    def summary(self) -> str:
        """For the log."""
        if not self.tests:
            return "Nothing could be checked for predicting the label without the image: there are too few patients."
        if not self.found:
            return "No column, order of the ids, or size or format of the files was found to predict the label."
        columns = [association for association in self.found if association.source == "column"]
        others = [association for association in self.found if association.source != "column"]
        sentences = [f"Without the image, these predict the label: {listing(others, _MOST_NAMED)}."] * bool(others)
        sentences += [
            f"Columns that predict the label: {listing(columns, _MOST_NAMED)}. The network never sees a column. Expect "
            "this of a diagnosis or a risk factor, and not of a camera, a clinic or a date."
        ] * bool(columns)
        return " ".join(sentences)
