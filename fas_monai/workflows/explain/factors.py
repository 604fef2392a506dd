"""The columns of `--by`: which measure quality or derive from the score, and their level for an eye or a patient."""

import re

import numpy as np
import pandas as pd

from fas_monai.stats.groups import UNKNOWN
from fas_monai.tables.attributes import Attribute, compact
from fas_monai.tables.units import Units

_QUALITY = "quality|clarity|sharpness|blur(ry|red|riness)?|focus|art[ie]facts?|illumination|(un)?gradab(le|ility)"
_QUALITY += "|signalstrength|fielddefinition"
_FILLER_WORDS = (
    "image|img|photo|scan|fundus|oct|eye|overall|is|has|poor|low|good|score|grade|index|level|label|class|rating"
)
_NAMES_QUALITY = re.compile(f"({_FILLER_WORDS})*({_QUALITY})({_FILLER_WORDS})*")
_NAMES_A_PREDICTION = re.compile(r"predict(ed|ion)|(?<![a-z])pred(?![a-z])")
# The largest ratio of observed to expected level changes at which a column counts as derived from the score.
_DERIVED, _DERIVED_IF_SO_NAMED = 0.1, 0.75
_FEWEST_CHANGES = 10


def names_quality(name: str) -> bool:
    """Whether a column's whole name means image quality.

    >>> [names_quality(name) for name in ("Image quality", "clarity", "inequality_index", "quality_of_life")]
    [True, True, False, False]
    """
    return bool(_NAMES_QUALITY.fullmatch(re.sub(r"[\W\d_]", "", name.casefold())))


def determines_label(factor: Attribute, label: np.ndarray) -> bool:
    """Whether each level lies in one class, as a grade does from which the label was made."""
    return not set(factor.codes[label == 0]) & set(factor.codes[label == 1]) - {UNKNOWN}


def is_derived_from_score(factor: Attribute, score: np.ndarray, label: np.ndarray) -> bool:
    """Whether the column is derived from the score, as a predicted grade is.

    This counts runs, as the Wald-Wolfowitz test does. With each class sorted by score, a derived column changes level
    far less often than it would in random order.
    """
    if determines_label(factor, label):
        return False
    order = np.lexsort([np.random.default_rng(0).random(len(score)), score])
    order = order[~np.isnan(score[order]) & (factor.codes[order] != UNKNOWN)]
    changes = by_chance = 0.0
    for levels in (factor.codes[order[label[order] == kind]] for kind in (0, 1)):
        if len(sizes := np.unique(levels, return_counts=True)[1]):
            changes += np.count_nonzero(np.diff(levels)) - (len(sizes) - 1)
            by_chance += len(levels) - (sizes**2).sum() / len(levels) - (len(sizes) - 1)
    most = _DERIVED_IF_SO_NAMED if _NAMES_A_PREDICTION.search(factor.name.casefold()) else _DERIVED
    return by_chance >= _FEWEST_CHANGES and changes <= most * by_chance


def factor_by_unit(factor: Attribute, units: Units, *, in_bands: bool) -> tuple[Attribute, list[str]]:
    """Each unit's level, and a note if the rows of some differ.

    A number takes its highest value, as the label does. Words have no order, so each set of them is a level.
    """
    known = np.where(factor.codes == UNKNOWN, np.nan, factor.codes)
    if not (differing := int(units.varies(known).sum())):
        return compact(units.highest(factor.codes), factor.names, factor.name), []
    note = f"'{factor.name}' varies within {differing:,} of the {units.unit}s, and each"
    values = np.arange(len(factor.names)) if in_bands else pd.to_numeric(factor.names, errors="coerce")
    if not np.isnan(values).any():
        rising = np.argsort(values)
        ranks = np.where(factor.codes == UNKNOWN, UNKNOWN, np.argsort(rising)[factor.codes])
        names = [factor.names[code] for code in rising]
        return compact(units.highest(ranks), names, factor.name), [f"{note} took its highest value."]
    has = np.zeros((units.codes.max() + 1, len(factor.names) + 1), bool)
    has[units.codes, factor.codes] = True  # The last column takes the unknown rows.
    sets, codes = np.unique(has[:, :-1], axis=0, return_inverse=True)
    names = [" and ".join(np.array(factor.names)[members]) for members in sets]
    codes = np.where(has[:, :-1].any(axis=1), codes.ravel(), UNKNOWN)
    return compact(codes, names, factor.name), [f"{note} set of values counted as a level of its own."]
