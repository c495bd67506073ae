"""Rank tests on arrays of losses, in which lower is better.

scipy.stats is not used: importing it takes a quarter of the time budget for reporting a stored run, and its
exact Wilcoxon test does not handle ties. The unit tests compare these functions with it where it applies.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from math import nan

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, chdtrc, ndtr

from lwrdg_cli.engine.arrays import Floats

ALPHA = 0.05
MIN_DATASET_COUNT = 5  # with fewer, not even a one-sided exact test can reach ALPHA
_MAX_EXACT_SAMPLE_SIZE = 100
_SIGNIFICANT_DIGITS = 12
_POSTERIOR_SAMPLE_COUNT = 50_000  # a probability's standard error is at most 0.0023
_PRIOR_STRENGTH = 0.5  # the weight of a pseudo-observation at zero


def compute_differences(first: Floats, second: Floats) -> Floats:
    """Return `first - second`, rounded relative to the operands, so that 0.3 - 0.2 ties with 0.2 - 0.1."""
    return _round_significant(first - second, np.maximum(np.abs(first), np.abs(second)))


def rank_rows(losses: Floats) -> Floats:
    """Rank each row of `losses` from 1 for the lowest. Ties get the mean of their ranks."""
    ranks = [_rank_values(_round_significant(row, np.abs(row))) for row in losses]
    return np.array(ranks).reshape(losses.shape)


def compute_friedman_test(ranks: Floats, *, correct_ties: bool) -> tuple[float, float]:
    """Return Friedman's chi-squared statistic and its p-value, from `ranks` [dataset, method]."""
    dataset_count, method_count = ranks.shape
    centred = ranks - (method_count + 1) / 2
    untied_sum_of_squares = dataset_count * method_count * (method_count**2 - 1) / 12
    sum_of_squares = (centred**2).sum() if correct_ties else untied_sum_of_squares
    statistic = (
        (method_count - 1) * (centred.sum(axis=0) ** 2).sum() / sum_of_squares if sum_of_squares else 0
    )
    return float(statistic), float(chdtrc(method_count - 1, statistic))


def compute_one_sided_wilcoxon_p(differences: Floats) -> float:
    """Test whether `differences` are below zero, by the normal approximation, as the paper does."""
    signed_ranks = _compute_signed_ranks(differences)
    return float(ndtr(_compute_z_score(signed_ranks))) if len(signed_ranks) else 1.0


def compute_two_sided_wilcoxon_p(differences: Floats) -> float:
    """Return the fraction of all sign assignments whose rank sum is at least as extreme as that observed.

    Above `_MAX_EXACT_SAMPLE_SIZE` non-zero differences, the normal approximation is used.
    """
    signed_ranks = _compute_signed_ranks(differences)
    if len(signed_ranks) > _MAX_EXACT_SAMPLE_SIZE:
        return float(2 * ndtr(-abs(_compute_z_score(signed_ranks))))
    doubled = (2 * signed_ranks).astype(int)  # a tied rank can be a half-integer
    smaller_sum = min(doubled[doubled > 0].sum(), -doubled[doubled < 0].sum())
    cdf = _compute_rank_sum_cdf(tuple(sorted(np.abs(doubled).tolist())))
    return min(1.0, 2 * float(cdf[smaller_sum]))


def compute_nemenyi_p(rank_differences: Floats, method_count: int, dataset_count: int) -> Floats:
    """Return the probability that the range of all average ranks is at least each of `rank_differences`."""
    standard_error = np.sqrt(method_count * (method_count + 1) / (12 * dataset_count))
    ranges = np.abs(rank_differences)[..., None] / standard_error
    # The studentised range's CDF, integrated over the maximum of `method_count` standard normal values.
    maximum, step = np.linspace(-9, 9, 721, retstep=True)
    density = method_count * np.exp(-(maximum**2) / 2) / np.sqrt(2 * np.pi)
    integrand = density * (ndtr(maximum) - ndtr(maximum - ranges)) ** (method_count - 1)
    return np.clip(1 - step * integrand.sum(axis=-1), 0, 1)


def compute_bayesian_signed_rank(differences: Floats, rope: float) -> tuple[float, float, float]:
    """Return the posterior probabilities that `differences` lie mostly below, within and above ±`rope`.

    This is the test of Benavoli et al. (2017), with baycomp's prior. The samples have a fixed seed.
    """
    values = np.concatenate([[0.0], np.sort(differences)])  # sorted, so that the row order has no effect
    sums = np.add.outer(values, values)
    weights = _sample_dirichlet_weights(len(differences))
    below, above = (
        np.einsum("ij,ij->i", weights @ np.heaviside(np.round(sign * sums / rope - 2, 9), 0.5), weights)
        for sign in (-1, 1)
    )
    counts = np.bincount(np.argmax([below, 1 - below - above, above], axis=0), minlength=3)
    p_below, p_within, p_above = (counts / len(weights)).tolist()
    return p_below, p_within, p_above


def count_required_datasets(test_count: int) -> int:
    """Return the minimum number of datasets for an adjusted two-sided Wilcoxon p-value below `ALPHA`."""
    return int(np.log2(2 * test_count / ALPHA)) + 1


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` as one family. NaN stands for a test that was not run, and is not counted."""
    ascending = sorted((p, index) for index, p in enumerate(p_values) if not np.isnan(p))
    adjusted = [nan] * len(p_values)
    running_max = 0.0
    for rank, (p, index) in enumerate(ascending):
        adjusted[index] = running_max = min(1.0, max(running_max, (len(ascending) - rank) * p))
    return adjusted


def compute_median_interval(values: Floats) -> tuple[float, float]:
    """Return a distribution-free 95% interval of the median, from order statistics; NaN below 6 values."""
    order = int((bdtr(np.arange(len(values)), len(values), 0.5) <= ALPHA / 2).sum())
    ascending = np.sort(values)
    return (float(ascending[order - 1]), float(ascending[-order])) if order else (nan, nan)


def find_cliques(is_not_significant: NDArray[np.bool_]) -> list[list[int]]:
    """Return sets of method indices, such that two methods share one if and only if `is_not_significant`.

    Contiguous ranges alone, as in the usual diagram, would lose a pair with a significantly different
    method ranked between them.
    """
    cliques: list[list[int]] = []
    indices = range(len(is_not_significant))
    # Adjacent methods are taken first, so that most cliques are contiguous.
    for first, last in sorted(combinations(indices, 2), key=lambda pair: pair[1] - pair[0]):
        if is_not_significant[first, last] and not any({first, last} <= set(clique) for clique in cliques):
            members = [first, last]
            for _, candidate in sorted((abs(2 * index - first - last), index) for index in indices):
                if candidate not in members and is_not_significant[candidate, members].all():
                    members.append(candidate)
            cliques.append(sorted(members))
    return sorted(cliques)


def _round_significant(values: Floats, magnitudes: Floats) -> Floats:
    """Round each value at the last of the `_SIGNIFICANT_DIGITS` of its magnitude."""
    decimals = _SIGNIFICANT_DIGITS - np.ceil(np.log10(np.where(magnitudes > 0, magnitudes, 1))).astype(int)
    return np.array(list(map(round, values.tolist(), decimals.tolist(), strict=True)))


def _rank_values(values: Floats) -> Floats:
    ascending = np.sort(values)
    return (np.searchsorted(ascending, values, "left") + np.searchsorted(ascending, values, "right") + 1) / 2


def _compute_signed_ranks(differences: Floats) -> Floats:
    """Rank by Pratt's method: zeros take the lowest ranks, and are then dropped."""
    return (np.sign(differences) * _rank_values(np.abs(differences)))[differences != 0]


def _compute_z_score(signed_ranks: Floats) -> float:
    return signed_ranks.sum() / np.sqrt((signed_ranks**2).sum())


@lru_cache(maxsize=1)
def _sample_dirichlet_weights(dataset_count: int) -> Floats:
    """Return weights [sample, observation], in which the first observation is the prior's."""
    concentrations = [_PRIOR_STRENGTH, *np.ones(dataset_count)]
    return np.random.default_rng(0).dirichlet(concentrations, _POSTERIOR_SAMPLE_COUNT)


@lru_cache(maxsize=64)
def _compute_rank_sum_cdf(integer_ranks: tuple[int, ...]) -> Floats:
    """Return P(sum <= s) for each integer s, if each rank is included with probability 1/2."""
    probabilities = np.zeros(sum(integer_ranks) + 1)
    probabilities[0] = 1.0
    for rank in integer_ranks:
        probabilities[rank:] += probabilities[:-rank].copy()
        probabilities /= 2
    return probabilities.cumsum()
