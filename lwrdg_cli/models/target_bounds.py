"""Bounds on predictions, inferred from a target's training values."""

import numpy as np

from lwrdg_cli.engine.arrays import Floats


def infer_target_bounds(targets: Floats) -> tuple[Floats, Floats]:
    """Return the lower and the upper bound, each [target], of `targets` [row, target].

    The lower bound is 0 for positive integers and for a target whose minimum is 0. The upper bound is 1 for
    a target whose range is exactly [0, 1]. All other bounds are infinite. NaN cells are ignored.
    """
    minima, maxima = np.fmin.reduce(targets), np.fmax.reduce(targets)
    is_count = (minima > 0) & ~(targets % 1 > 0).any(axis=0)
    is_fraction = (minima == 0) & (maxima == 1)
    return np.where(is_count | (minima == 0), 0, -np.inf), np.where(is_fraction, 1, np.inf)
