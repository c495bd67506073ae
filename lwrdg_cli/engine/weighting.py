"""Weighting rules, from a query's neighbours and their distances to weights: gravitation, or distance."""

from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.engine.heom import compute_distance
from lwrdg_cli.engine.jit import jit_entry_point, jit_inline, jit_internal
from lwrdg_cli.engine.kernels import evaluate_kernel
from lwrdg_cli.engine.neighbour_search import NearestRows, count_nearest
from lwrdg_cli.engine.sorting import argsort_stable

_FORCE_TOLERANCE = 1e-9  # relative; neighbours with forces this close keep their training order
_evaluate_kernel = jit_inline(evaluate_kernel)


class Weighting(NamedTuple):
    """How a local method selects and weights a query's neighbours."""

    name: str  # "gravitation", "distance" or "uniform"
    kernel: str
    k: int
    neighbourhood_weight: bool = True  # False: gravitation with w = 1 for every row


class Neighbourhoods(NamedTuple):
    """Weighted neighbours in CSR layout: query i has the entries offsets[i] : offsets[i + 1].

    They are in the order in which the local model receives them.
    """

    offsets: Ints
    rows: Ints
    weights: Floats


@jit_entry_point
def compute_raw_masses(nearest: NearestRows, rows: Ints, targets: Floats, ks: Ints) -> Floats:
    """Return the neighbourhood weight w = Pxy Px / Py - (1 - Pxy) Px / (1 - Py) of `rows`, as [k, row].

    Px, Py and Pxy are the means of dX, dY and dX dY over a row's neighbours. `nearest` includes the row
    itself, which is skipped.
    """
    row_count = len(nearest.offsets) - 1
    masses = np.empty((len(ks), row_count))
    caps = np.full(targets.shape[1], np.inf)
    input_distances, target_distances = np.empty(len(targets)), np.empty(len(targets))
    for index in range(row_count):
        row = rows[index]
        neighbour_count = 0
        for entry in range(nearest.offsets[index], nearest.offsets[index + 1]):
            input_distances[neighbour_count] = nearest.distances[entry]
            target_distances[neighbour_count] = compute_distance(
                targets[row], targets[nearest.rows[entry]], caps
            )
            neighbour_count += nearest.rows[entry] != row
        for k_index, k in enumerate(ks):
            count = count_nearest(input_distances[:neighbour_count], k)
            p_x = p_y = p_xy = 0.0
            for neighbour in range(count):
                p_x += input_distances[neighbour]
                p_y += target_distances[neighbour]
                p_xy += input_distances[neighbour] * target_distances[neighbour]
            p_x, p_y, p_xy = p_x / count, p_y / count, p_xy / count  # summed first, so that Py = 1 is exact
            masses[k_index, index] = (p_xy * p_x / p_y if p_y != 0 else 0.0) - (
                (1 - p_xy) * p_x / (1 - p_y) if p_y != 1 else 0.0
            )
    return masses


def normalise_masses(raw_masses: Floats) -> Floats:
    """Map the masses of one k to [1, 2], as the first author's build does; the paper says [0, 1]."""
    with np.errstate(all="ignore"):
        masses = 1 + (raw_masses - raw_masses.min()) / (max(raw_masses.max(), 0) - raw_masses.min())
    return np.where(np.isfinite(masses), masses, 1.0)


@jit_entry_point
def compute_neighbour_weights(nearest: NearestRows, k: int, masses: Floats, kernel: int) -> Neighbourhoods:
    """Weight each query's `k` nearest rows: by gravitation, or by distance if masses[row] is empty."""
    query_count = len(nearest.offsets) - 1
    offsets = np.zeros(query_count + 1, np.int64)
    rows, weights = np.empty(len(nearest.rows), np.int64), np.empty(len(nearest.rows))
    for query in range(query_count):
        entries = slice(nearest.offsets[query], nearest.offsets[query + 1])
        near_rows, distances = nearest.rows[entries], nearest.distances[entries]
        forces = np.empty(count_nearest(distances, k))
        for index in range(len(forces)):
            forces[index] = (
                masses[near_rows[index]] / (distances[index] ** 2 + 0.001)
                if len(masses)
                else -distances[index]
            )
        order = _sort_by_force(forces, near_rows)
        extreme = forces.max() if len(masses) else -distances[len(forces) - 1]
        end = offsets[query]
        for index in order:
            ratio = forces[index] / extreme if extreme != 0 else 0.0
            rows[end] = near_rows[index]
            weights[end] = _evaluate_kernel(kernel, 1 - ratio if len(masses) else ratio)
            end += 1
        offsets[query + 1] = end
    return Neighbourhoods(offsets, rows[: offsets[-1]], weights[: offsets[-1]])


@jit_internal
def _sort_by_force(forces: Floats, rows: Ints) -> Ints:
    """Return the indices that sort `forces` ascending, with ties in the order of `rows`."""
    order = argsort_stable(forces)
    keys = np.empty(len(forces))
    group = 0
    for index, neighbour in enumerate(order):
        group += forces[neighbour] - forces[order[max(index - 1, 0)]] > _FORCE_TOLERANCE * abs(
            forces[neighbour]
        )
        keys[neighbour] = (group << 28) + rows[neighbour]
    return order if group == len(forces) - 1 else argsort_stable(keys)
