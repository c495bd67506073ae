"""The paper's five weighting kernels. Imports no numba: `weighting` compiles the formula."""

from enum import IntEnum

import numpy as np


class Kernel(IntEnum):
    """The kernels, by their names in a config."""

    linear = 0
    epanechnikov = 1
    tricube = 2
    inverse = 3
    gauss = 4


def evaluate_kernel(kernel: int, v: float) -> float:
    """Return the weight at `v` in [0, 1]. Weka's 1.0001 keeps the weight at v = 1 positive."""
    if kernel == Kernel.linear:
        return 1.0001 - v
    if kernel == Kernel.epanechnikov:
        return 0.75 * (1.0001 - v * v)
    if kernel == Kernel.tricube:
        return (1.0001 - v**3) ** 3
    if kernel == Kernel.inverse:
        return 1 / (1 + v)
    if kernel == Kernel.gauss:
        return np.exp(-v * v)
    raise NotImplementedError("kernel must be a member of Kernel")
