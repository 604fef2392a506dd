"""The patients of runs up to format 4 that named a column of file names, as in `--patient_column image`.

Those releases took the word for the eye out of each name. Their tables hold no other ids, so this rule must not change.
"""

import pandas as pd

# It stands for this rule wherever a patient pattern does.
WITHOUT_EYE = "(the name without its eye)"
_EYE = r"(?<![a-z])(left|right|od|os|le|re|l|r)(?:eye)?\d?(?![a-z])"


def without_eye(names: pd.Series) -> pd.Series | None:
    """The patients, or None if no two names are one patient's two eyes, and so the names were ids as they stood."""
    if not names.head(1000).astype(str).str.casefold().str.count(_EYE).any():
        return None
    names = names.astype(str).str.casefold().str.replace("\\", "/")
    parts = names.str.extract(f"^(.*){_EYE}(.*)$").set_axis(["before", "eye", "after"], axis=1).fillna("")
    is_numbered = parts["before"].str.contains(r"\d[^/]*$") & ~parts["after"].str.contains("/")
    patients = parts["before"].where(is_numbered, parts["before"] + parts["after"]).where(parts["eye"] != "", names)
    sides = parts["eye"].replace({"od": "r", "os": "l"}).str[:1]
    has_pair = (sides.where(sides != "").groupby(patients.to_numpy()).nunique() > 1).any()
    return patients.str.rstrip("_- ") if has_pair else None
