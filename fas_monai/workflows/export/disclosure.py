"""Which groups a model card may show, so that it tells nothing of fewer than five patients."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

FEWEST_TO_SHOW = 5


def _spanned(shown: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The weight of each shown row in each target that sums and differences of those rows give, and zero for others."""
    weights = np.linalg.lstsq(shown.T, targets.T, rcond=None)[0].T
    return weights * (np.abs(weights @ shown - targets).max(axis=1, keepdims=True) < 1e-6)


def may_show(
    groups: Sequence[np.ndarray], attributes: Sequence[str], patients: np.ndarray, labels: np.ndarray
) -> list[bool]:
    """For one split. `groups` has a mask of its rows for each group, and `attributes` each group's attribute.

    A set of rows is small if either class has under five of its patients. Small groups are hidden, and then the least
    of the others until no subtraction gives a hidden group, a small rest of an attribute, or a small intersection.
    """
    cells, cell_of = np.unique(np.array(groups), axis=1, return_inverse=True)
    people = pd.DataFrame(
        {"cell": cell_of.ravel(), "patient": pd.factorize(patients)[0], "label": labels}
    ).drop_duplicates()
    cell, patient, label = people.to_numpy().T

    def is_small(chosen: np.ndarray) -> bool:
        counts = (len(np.unique(patient[chosen[cell] & (label == kind)])) for kind in (0, 1))
        return bool(chosen.any()) and min(counts) < FEWEST_TO_SHOW

    sizes, kinds = np.sum(groups, axis=1), np.array(attributes)
    shown = np.array([not is_small(mask) for mask in cells])
    small_cells = list(filter(is_small, np.eye(cells.shape[1], dtype=bool)))
    while (shown & (sizes > 0)).any():
        rests = [cells[(kinds == kind) & ~shown].any(axis=0) for kind in dict.fromkeys(attributes)]
        # What is left of a group once those of another attribute that lie within it are taken away.
        for whole in cells[shown]:
            inside = shown & ~(cells & ~whole).any(axis=1)
            rests += [whole & ~cells[inside & (kinds == kind)].any(axis=0) for kind in set(kinds[inside])]
        targets = [*small_cells, *filter(is_small, [*cells[~shown], *rests])]
        if not targets:
            break
        telling = np.flatnonzero(shown)[
            (np.abs(_spanned(cells[shown] * 1.0, np.array(targets) * 1.0)) > 1e-6).any(axis=0)
        ]
        if not len(telling):
            break
        shown[telling[sizes[telling].argmin()]] = False
    return shown.tolist()
