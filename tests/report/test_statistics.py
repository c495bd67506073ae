from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lwrdg_cli.report import statistics

small_differences = st.lists(st.integers(-4, 4), min_size=1, max_size=10).map(
    lambda differences: np.array(differences, float)
)


@given(small_differences)
def test_two_sided_wilcoxon_matches_enumeration_with_ties_and_zeros(differences):
    ranks = stats.rankdata(np.abs(differences))[differences != 0]
    observed = abs(ranks @ np.sign(differences[differences != 0]))
    sums = [abs(ranks @ np.array(signs)) for signs in product([-1, 1], repeat=len(ranks))]
    assert statistics.compute_two_sided_wilcoxon_p(differences) == pytest.approx(
        np.mean(np.array(sums) >= observed)
    )


@pytest.mark.parametrize(("count", "method"), [(6, "exact"), (18, "exact"), (45, "exact"), (300, "approx")])
def test_two_sided_wilcoxon_matches_scipy(count, method):
    differences = np.random.default_rng(count).normal(0.2, 1, count)
    assert statistics.compute_two_sided_wilcoxon_p(differences) == pytest.approx(
        stats.wilcoxon(differences, method=method).pvalue
    )


@pytest.mark.parametrize("seed", range(5))
def test_one_sided_wilcoxon_matches_scipy_pratt(seed):
    differences = np.random.default_rng(seed).integers(-5, 4, 18).astype(float)
    expected = stats.wilcoxon(differences, zero_method="pratt", alternative="less", method="approx").pvalue
    assert statistics.compute_one_sided_wilcoxon_p(differences) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_friedman_with_tie_correction_matches_scipy(seed):
    scores = np.random.default_rng(seed).integers(0, 4, (12, 5)).astype(float)
    actual = statistics.compute_friedman_test(statistics.rank_rows(scores), correct_ties=True)
    assert actual == pytest.approx(tuple(stats.friedmanchisquare(*scores.T)))


def test_rank_tests_return_one_for_tied_scores():
    assert (
        statistics.compute_one_sided_wilcoxon_p(np.zeros(8))
        == statistics.compute_two_sided_wilcoxon_p(np.zeros(8))
        == 1
    )
    for correct_ties in (False, True):
        assert statistics.compute_friedman_test(
            statistics.rank_rows(np.ones((8, 3))), correct_ties=correct_ties
        ) == (0, 1)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_rounding_error_breaks_no_tie_at_any_scale(scale):
    differences = statistics.compute_differences(
        np.array([0.3, 0.2, 0.1 + 0.2]) * scale, np.array([0.2, 0.1, 0.3]) * scale
    )
    assert differences[0] == differences[1] > differences[2] == 0
    assert statistics.rank_rows(np.array([[0.1 + 0.2, 0.3, 0.3001]]) * scale).tolist() == [[1.5, 1.5, 3]]


def test_holm_correction_steps_down_and_ignores_nan():
    adjusted = statistics.apply_holm_correction([0.04, np.nan, 0.01, 0.03, 0.6])
    assert adjusted == pytest.approx([0.09, np.nan, 0.04, 0.09, 0.6], nan_ok=True)


@pytest.mark.parametrize(("count", "expected"), [(5, (np.nan, np.nan)), (6, (1, 6)), (18, (5, 14))])
def test_median_interval_uses_sign_test_order_statistics(count, expected):
    assert statistics.compute_median_interval(np.arange(count, 0.0, -1)) == pytest.approx(
        expected, nan_ok=True
    )


@given(st.integers(2, 22), st.floats(0, 1), st.integers(0, 99))
def test_find_cliques_joins_exactly_non_significant_pairs(count, fraction, seed):
    upper = np.triu(np.random.default_rng(seed).random((count, count)) < fraction, 1)
    is_not_significant = upper | upper.T | np.eye(count, dtype=bool)
    cliques = statistics.find_cliques(is_not_significant)
    for first, second in combinations(range(count), 2):
        assert (
            any(first in clique and second in clique for clique in cliques)
            == is_not_significant[first, second]
        )


def test_rounding_is_unaffected_by_large_score_on_other_dataset():
    first = np.array([2e9, *np.linspace(0.001, 0.009, 9)])
    second = first * np.linspace(1.01, 1.1, 10)
    p = statistics.compute_two_sided_wilcoxon_p(statistics.compute_differences(first, second))
    assert p == pytest.approx(stats.wilcoxon(first, second).pvalue)
    assert statistics.rank_rows(np.array([[2e9, 0.0011, 0.001]])).tolist() == [[3, 2, 1]]


@pytest.mark.parametrize("method_count", [2, 5, 22])
def test_nemenyi_matches_studentised_range(method_count):
    differences = np.array([0, 0.5, 1.5, 4])
    ranges = differences / np.sqrt(method_count * (method_count + 1) / (12 * 14))
    expected = stats.studentized_range.sf(ranges, method_count, np.inf)
    assert statistics.compute_nemenyi_p(differences, method_count, 14) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("test_count", [1, 3, 10, 231])
def test_count_required_datasets_is_minimum_for_significance(test_count):
    required_count = statistics.count_required_datasets(test_count)
    p_below_count, p_at_count = (
        test_count * statistics.compute_two_sided_wilcoxon_p(np.arange(1.0, n + 1))
        for n in (required_count - 1, required_count)
    )
    assert p_at_count < statistics.ALPHA <= p_below_count


@pytest.mark.parametrize(
    ("differences", "rope", "expected"),
    [
        ([-0.03, -0.02, -0.012, -0.004, 0, 0.003, 0.011, 0.04], 0.01, (0.16792, 0.73696, 0.09512)),
        ([-2, -1, -1, 0, 1, 1, 3, 4], 1, (0.01856, 0.66278, 0.31866)),  # with sums on the region's limits
        ([0.004, 0.006, 0.012, 0.015, 0.02, -0.001], 0.01, (0.0, 0.72578, 0.27422)),
    ],
)
def test_bayesian_signed_rank_matches_baycomp(differences, rope, expected):
    """`expected` is baycomp 1.0.3's `SignedRankTest.probs(zeros, differences, rope, random_state=0)`."""
    differences = np.array(differences, float)
    probabilities = statistics.compute_bayesian_signed_rank(differences, rope)
    assert probabilities == pytest.approx(expected, abs=0.01)  # three standard errors of the two samplers
    assert statistics.compute_bayesian_signed_rank(differences[::-1], rope) == probabilities
