"""Array types of the engine, conversion to them, and power-of-two rescaling. Imports no numba."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.float64]
type Floats32 = NDArray[np.float32]
type Ints = NDArray[np.int64]
type Ints32 = NDArray[np.int32]
type Bools = NDArray[np.bool_]


# The highest magnitude, as a power of two, whose sums of squares do not overflow. Rescaling to it leaves the
# widest exponent range for the small values.
ENGINE_MAX_EXPONENT = 480


class TrainingSet(NamedTuple):
    """Training rows. Their order determines the bootstrap samples.

    A missing input is NaN. A nominal input holds the codes 0..category_count-1; in a query, any other code
    is a category unseen in training.
    """

    inputs: Floats  # [row, column]
    category_counts: Ints  # [column]; 0 if numeric
    targets: Floats  # [row, target], none missing


def as_floats(values: ArrayLike) -> Floats:
    """Return a writable, C-contiguous float64 array. Any other array type would trigger a recompilation."""
    return np.require(values, np.float64, ["C", "W", "E"])


def mask_unseen_categories(queries: Floats, category_counts: Ints) -> Floats:
    """Return a copy of `queries` with NaN for each category code unseen in training."""
    unseen = (category_counts > 0) & ((queries < 0) | (queries >= category_counts))
    return as_floats(np.where(unseen, np.nan, queries))


def compute_scale_exponents(values: Floats, max_exponent: int = 0) -> Ints:
    """Return, per column, the power of two that scales its largest magnitude to just under 2**max_exponent.

    NaN is ignored. Scaling with `np.ldexp` keeps sums and squares from overflowing or underflowing, and
    changes no digit of any result.
    """
    magnitudes = np.fmax.reduce(np.abs(values))
    return max_exponent - np.frexp(np.nan_to_num(magnitudes))[1]


def rescale_targets(training: TrainingSet) -> tuple[TrainingSet, Ints]:
    """Return `training` in the engine's array types with rescaled targets, and the targets' exponents."""
    targets = as_floats(training.targets)
    exponents = compute_scale_exponents(targets, ENGINE_MAX_EXPONENT)
    category_counts = np.array(training.category_counts, np.int64)
    return TrainingSet(as_floats(training.inputs), category_counts, np.ldexp(targets, exponents)), exponents
