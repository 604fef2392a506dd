"""Before format 5 a run's predictions had no decision, and its report applied one threshold to the first score."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from fas_monai.core.errors import Problems
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.record import RunRecord
from fas_monai.tables.columns import read_numbers
from fas_monai.tables.reading import read_table


def with_decisions(predictions: Path, record: RunRecord) -> Path | pd.DataFrame:
    """A run's predictions with the decisions that its model gives today. Only those for grades can differ."""
    if record.stores_decisions or record.threshold is None or not (rule := DecisionRule.of(record)).task.is_compound:
        return predictions
    names = [f"probability_{grade}" for grade in rule.task.scale[1:]]
    table = read_table(predictions, names)
    scored, problems = (table.column(names[0]) != "").to_numpy(), Problems(table.source)
    probabilities = np.full((len(scored), len(names)), np.nan)
    probabilities[scored] = np.transpose([read_numbers(table.column(name)[scored], problems) for name in names])
    problems.raise_any()
    rows = table.frame.drop(columns=table.find("decision") or [])
    return rows.assign(decision=rule.columns(logit(probabilities))["decision"])
