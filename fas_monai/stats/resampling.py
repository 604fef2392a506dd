"""Cluster bootstrap and permutation of whole patients, in chunks of replicates to limit memory."""

from collections.abc import Iterator

import numpy as np

_VALUES_AT_ONCE = 400_000


def _chunks(replicates: int, rows: int) -> Iterator[int]:
    most = max(_VALUES_AT_ONCE // rows, 1)
    return (min(most, replicates - start) for start in range(0, replicates, most))


def bootstrap_weights(patient: np.ndarray, replicates: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """How often each row is drawn, with shape (some replicates, rows). `patient` holds codes from 0 without gaps."""
    patients = int(patient.max()) + 1
    for size in _chunks(replicates, len(patient)):
        counts = np.empty((size, patients), np.int32)
        for row in counts:
            row[:] = np.bincount(rng.integers(patients, size=patients), minlength=patients)
        yield counts if patients == len(patient) else counts.take(patient, axis=1)


def permuted_groups(
    group: np.ndarray, label: np.ndarray, patient: np.ndarray, replicates: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Each row's group after a permutation among patients with the same numbers of rows and of positive rows."""
    _, first, patient = np.unique(patient, return_index=True, return_inverse=True)
    stratum_key = np.bincount(patient) * (len(patient) + 1) + np.bincount(patient, label).astype(np.int64)
    order = np.argsort(stratum_key, kind="stable")
    edges = np.flatnonzero(np.diff(stratum_key[order])) + 1
    strata = np.split(group[first][order].astype(np.intp), edges)
    position = np.argsort(order)[patient]
    for size in _chunks(replicates, len(patient)):
        shuffled = [rng.permuted(np.tile(stratum, (size, 1)), axis=1).astype(np.int8) for stratum in strata]
        yield np.concatenate(shuffled, axis=1).take(position, axis=1)
