"""Random draws of whole patients, a few replicates at a time so that memory stays flat."""

from collections.abc import Iterator

import numpy as np

_VALUES_AT_ONCE = 400_000


def _chunks(replicates: int, rows: int) -> Iterator[int]:
    most = max(_VALUES_AT_ONCE // rows, 1)
    return (min(most, replicates - start) for start in range(0, replicates, most))


def bootstrap_weights(patient: np.ndarray, replicates: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """How often each row is drawn, with shape (some replicates, rows). `patient` holds codes from 0 without gaps."""
    people = int(patient.max()) + 1
    for size in _chunks(replicates, len(patient)):
        counts = np.empty((size, people), np.int32)
        for row in counts:
            row[:] = np.bincount(rng.integers(people, size=people), minlength=people)
        yield counts if people == len(patient) else counts.take(patient, axis=1)


def permuted_groups(
    group: np.ndarray, label: np.ndarray, patient: np.ndarray, replicates: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """The rows' groups after swaps between patients with the same counts of rows and of positive rows."""
    _, first, patient = np.unique(patient, return_index=True, return_inverse=True)
    kinds = np.bincount(patient) * (len(patient) + 1) + np.bincount(patient, label).astype(np.int64)
    order = np.argsort(kinds, kind="stable")
    edges = np.flatnonzero(np.diff(kinds[order])) + 1
    strata = np.split(group[first][order].astype(np.intp), edges)
    place = np.argsort(order)[patient]
    for size in _chunks(replicates, len(patient)):
        shuffled = [rng.permuted(np.tile(stratum, (size, 1)), axis=1).astype(np.int8) for stratum in strata]
        yield np.concatenate(shuffled, axis=1).take(place, axis=1)
