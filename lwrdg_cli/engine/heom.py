"""The paper's distance between rows: the heterogeneous Euclidean-overlap metric (HEOM).

A value is encoded as a coordinate and an offset, so that one formula covers every case:

    difference = min(|coordinate - other coordinate| + offset + other offset, cap)

A non-missing value has offset 0. A missing number has coordinate 0.5 and offset 0.5, which puts it at
max(v, 1 - v) from a value v and at 1 from another missing number. Categories are integers with a cap of 1.
"""

from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arrays import ENGINE_MAX_EXPONENT, Floats, Ints, as_floats, compute_scale_exponents
from lwrdg_cli.engine.jit import jit_inline

_MISSING_NUMBER = 0.5  # its coordinate and its offset
_MISSING_CATEGORY = -1.5  # with that offset, at least 1 from any category and from itself
# After power-of-two rescaling. At this magnitude all rows are equidistant, and squared distances are finite.
_MAX_MAGNITUDE = 1e240


class Scaling(NamedTuple):
    """Min-max scaling parameters, each of shape [column]."""

    exponent: Ints  # of the power-of-two rescaling, after which `minimum` and `span` apply
    minimum: Floats
    span: Floats  # infinite for a constant column, which therefore scales to 0
    cap: Floats


def fit_scaling(values: Floats, category_counts: Ints) -> Scaling:
    """Fit min-max scaling to the numeric columns of `values`. Nominal columns keep their codes."""
    nominal = category_counts > 0
    extremes = np.stack([np.fmin.reduce(values), np.fmax.reduce(values)])
    exponent = np.where(nominal, 0, compute_scale_exponents(extremes, ENGINE_MAX_EXPONENT))
    minimum, maximum = np.nan_to_num(np.ldexp(extremes, exponent))
    span = maximum - minimum
    return Scaling(
        exponent,
        np.where(nominal, 0.0, minimum),
        np.where(nominal, 1.0, np.where(span > 0, span, np.inf)),
        np.where(nominal, 1.0, np.inf),
    )


def apply_scaling(values: Floats, scaling: Scaling) -> Floats:
    """Return a scaled copy of values[row, column]. Missing values stay NaN."""
    with np.errstate(over="ignore"):
        scaled = as_floats(np.ldexp(values, scaling.exponent))
    np.clip(scaled, -_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=scaled)
    scaled -= scaling.minimum
    scaled /= scaling.span
    return scaled


@jit_inline
def encode_value(value: float, cap: float) -> tuple[float, float]:
    """Return the coordinate and the offset of a scaled value."""
    if np.isnan(value):
        return _MISSING_CATEGORY if cap == 1 else _MISSING_NUMBER, _MISSING_NUMBER
    return value, 0.0


@jit_inline
def compute_distance(row: Floats, other: Floats, caps: Floats) -> float:
    """Return the HEOM distance between two scaled rows."""
    total = 0.0
    for column in range(len(caps)):
        difference = abs(row[column] - other[column])
        if np.isnan(difference):
            coordinate, offset = encode_value(row[column], caps[column])
            other_coordinate, other_offset = encode_value(other[column], caps[column])
            difference = abs(coordinate - other_coordinate) + (offset + other_offset)
        total += min(difference, caps[column]) ** 2
    return np.sqrt(total)
