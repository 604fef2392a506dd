"""A folder that has had several models. Scores are compared only among visits that the same weights scored."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from fas_monai.deploy.monitor.drift import DriftTest, compare
from fas_monai.deploy.monitor.visits import Screening
from fas_monai.deploy.schema import DeployedModel
from fas_monai.runs.group_thresholds import tally
from fas_monai.stats.drift import Moments

MODEL_COLUMNS = ("model", "threshold", "first_date", "last_date", "visits", "is_current")


def reference_of(model: DeployedModel) -> dict[str, Moments]:
    stored = model.reference or {}
    return {name: Moments.from_json(stored[name]) for name in ("scores", "features") if stored.get(name)}


def compare_by_model(table: pd.DataFrame, models: Mapping[str, DeployedModel]) -> list[DriftTest]:
    """A new threshold changes the referral rate alone, so the other measures keep their first visits."""
    found = []
    for label, model in {model.label: model for model in models.values()}.items():
        tests = compare(visits := table[table["weights"] == label], reference_of(model))
        found += [test._replace(model=label) for test in tests if test.measure != "referral"]
        for key, part in visits.groupby("model"):
            rates = tests if len(part) == len(visits) else compare(part, {})
            found += [test._replace(model=key) for test in rates if test.measure == "referral"]
    return found


def _first_date(dates: pd.Series, others: pd.Series) -> str:
    """The day that best parts a model's visits from earlier models'. It also answers old visits that come again."""
    days, earlier = np.sort(dates.to_numpy(str)), np.sort(others[others <= dates.max()].to_numpy(str))
    misplaced = np.searchsorted(days, days) - np.searchsorted(earlier, days)
    return str(days[misplaced.argmin()])


def threshold_of(model: DeployedModel) -> float | str | None:
    """It is text where each group has its own."""
    if not model.has_referral:
        return None
    return model.shown_threshold if model.threshold_by else model.threshold


def about_groups(visits: Iterable[Screening], model: DeployedModel) -> list[str]:
    """How many of the current model's visits got each group's threshold."""
    if not model.threshold_by:
        return []
    each = tally(visit.model.group for visit in visits if visit.model.key == model.key and visit.model.group)
    return [f"The decision uses {model.threshold_by}. The visits with a result, by their threshold's group: {each}."]


def model_table(visits: pd.DataFrame, models: Mapping[str, DeployedModel]) -> pd.DataFrame:
    """The rows of `models.csv`. The last is the current model."""
    rows = []
    for index, (key, model) in enumerate(models.items()):
        dates, threshold = visits.loc[visits["model"] == key, "date"], threshold_of(model)
        first = _first_date(dates, visits.loc[visits["model"].isin(list(models)[:index]), "date"])
        rows.append((model.label, threshold, first, dates.max(), len(dates), key == list(models)[-1]))
    return pd.DataFrame(rows, columns=MODEL_COLUMNS)


def changes(table: pd.DataFrame) -> list[str]:
    """A sentence for each model but the first to be used, and what the changes mean."""
    later = table.sort_values("first_date", kind="stable")[1:]
    sentences = [
        f"From {row.first_date} the model is {row.model}"
        + (
            f", at the threshold {row.threshold:{'' if isinstance(row.threshold, str) else '.4g'}}."
            if pd.notna(row.threshold)
            else "."
        )
        for row in later.itertuples()
    ]
    meaning = (
        "Each model is compared with its own reference and first visits, and only the current one has current alerts."
    )
    return [*sentences, meaning] if sentences else []
