"""HEOM distance, neighbours, gravitation and kernels."""

import numpy as np

KERNELS = {
    "linear": lambda v: 1.0001 - v,
    "epanechnikov": lambda v: 0.75 * (1.0001 - v**2),
    "tricube": lambda v: (1.0001 - v**3) ** 3,
    "inverse": lambda v: 1 / (1 + v),
    "gauss": lambda v: np.exp(-(v**2)),
}


def compute_distances(table, category_counts, point):
    """Return the distance from `point` to each row of `table`, whose range scales the numeric columns."""
    squares = np.zeros(len(table))
    for column, category_count, value in zip(table.T, category_counts, point, strict=True):
        squares += (column != value) if category_count else compute_numeric_differences(column, value) ** 2
    return np.sqrt(squares)


def compute_numeric_differences(column, value):
    non_missing = column[~np.isnan(column)]
    low, span = (non_missing.min(), np.ptp(non_missing)) if len(non_missing) else (0, 0)
    rows, point = ((values - low) / span if span else values * 0 for values in (column, value))
    differences = np.abs(rows - point)
    present_values = np.where(np.isnan(rows), point, rows)  # where only one of the two is missing
    differences = np.where(np.isnan(differences), np.maximum(present_values, 1 - present_values), differences)
    return np.where(np.isnan(differences), 1, differences)


def find_nearest(distance, k):
    """Return the k nearest rows, and every row tied with the k-th."""
    kth = np.sort(distance)[min(k, len(distance)) - 1]
    return np.flatnonzero(distance <= kth * (1 + 1e-12))


def compute_masses(inputs, category_counts, targets, k):
    """Return each training row's neighbourhood weight w, in [1, 2]."""
    if len(inputs) == 1:
        return np.ones(1)
    masses = np.zeros(len(inputs))
    for row in range(len(inputs)):
        d_x = np.delete(compute_distances(inputs, category_counts, inputs[row]), row)
        d_y = np.delete(compute_distances(targets, [0] * targets.shape[1], targets[row]), row)
        neighbours = find_nearest(d_x, k)
        p_x, p_y, p_xy = (values[neighbours].sum() / len(neighbours) for values in (d_x, d_y, d_x * d_y))
        if p_y != 0:
            masses[row] += p_xy * p_x / p_y
        if p_y != 1:
            masses[row] -= (1 - p_xy) * p_x / (1 - p_y)
    with np.errstate(all="ignore"):
        masses = 1 + (masses - masses.min()) / (max(masses.max(), 0) - masses.min())
    return np.where(np.isfinite(masses), masses, 1)


def find_neighbourhood(inputs, category_counts, query, weighting, kernel, k, masses):
    """Return a query's neighbours in the local model's order, and their weights."""
    distance = compute_distances(inputs, category_counts, query)
    rows = find_nearest(distance, k)
    d = distance[rows]
    if weighting == "gravitation":
        force = masses[rows] / (d**2 + 0.001)
        order, v = argsort_with_tolerance(force), 1 - force / force.max()
    else:
        order, v = argsort_with_tolerance(-d), d / d.max() if d.max() else d
    weights = np.ones(len(rows)) if weighting == "uniform" else KERNELS[kernel](v)
    return rows[order], weights[order]


def argsort_with_tolerance(values):
    """Return the indices that sort `values`. Values equal to a relative 1e-9 keep their order."""
    tie_groups = []
    for index in np.argsort(values, kind="stable"):
        if tie_groups and values[index] - values[tie_groups[-1][-1]] <= 1e-9 * abs(values[index]):
            tie_groups[-1].append(index)
        else:
            tie_groups.append([index])
    return [index for group in tie_groups for index in sorted(group)]
