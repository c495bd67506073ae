"""The version of `auto`, the compute budgets of its base learners, and an estimate of its CPU time.

Planning imports this module, so it must load neither numba nor scikit-learn.
"""

from math import ceil, log2, sqrt
from typing import NamedTuple

AUTO_VERSION = 9  # part of the key of stored results: increment it whenever the predictions change

MIN_ROWS = 5
FOLD_COUNT = 5
SMALL_TABLE_ROWS = 300  # below it, hyperparameters and stacking weights overfit
MAX_ONE_HOT_CATEGORIES = 256  # of one input
_MAX_CROSS_FITTED_ROWS = 1_200
_MIN_ROWS_PER_INPUT_WITHOUT_CROSS_FITTING = 3
_FULL_BUDGET_ROWS = 8_000
_MIN_STEP_FRACTION = 1 / 3
PARTITION_OVERLAP = 0.5  # rows that a partition takes from outside its region, for each row inside
_MAX_BOOSTED_INPUTS = 100  # a tree samples its candidate inputs, so further inputs cost nothing
_MAX_BOOSTED_PAIRS = 400  # inputs times targets
_LONG_TABLE_ROWS = 12_000
_MAX_BOOSTED_PAIRS_ON_LONG_TABLES = 4_000
_MAX_VALUES_PER_TREE_LEVEL = 300_000  # rows times candidate inputs


class OptimiserBudget(NamedTuple):
    """The size of one optimisation of a Gaussian process's hyperparameters.

    All steps have the full batch size. Smaller early batches cannot resolve the weak inputs of a low-noise
    target, so their length scales diverge, and later steps do not recover them.
    """

    step_count: int  # on a long table
    batch_size: int

    def count_steps(self, row_count: int) -> int:
        """Return the number of steps. Fewer rows move the hyperparameters less far from their prior."""
        return ceil(self.step_count * min(max(sqrt(row_count / _FULL_BUDGET_ROWS), _MIN_STEP_FRACTION), 1))


class GaussianProcessSpec(NamedTuple):
    """The kernel and the budgets of one Gaussian process."""

    nu: float  # the Matérn kernel's smoothness: 0.5 or 1.5
    max_partition_rows: int
    budget: OptimiserBudget


SMOOTH_PROCESS = GaussianProcessSpec(1.5, 1_400, OptimiserBudget(84, 400))
ROUGH_PROCESS = GaussianProcessSpec(0.5, 1_400, OptimiserBudget(78, 256))
WHITENED_PROCESS = GaussianProcessSpec(1.5, 1_000, OptimiserBudget(48, 224))


def needs_cross_fitting(row_count: int, input_count: int) -> bool:
    """Return whether the rows are so few that a Gaussian process's hyperparameters overfit them."""
    min_rows = max(SMALL_TABLE_ROWS, _MIN_ROWS_PER_INPUT_WITHOUT_CROSS_FITTING * input_count)
    return row_count < min(min_rows, _MAX_CROSS_FITTED_ROWS)


def count_forest_trees(row_count: int) -> int:
    """Return the number of extra trees, summed over all folds."""
    return 150 if row_count <= 2_000 else 100


def count_split_candidates(row_count: int, input_count: int) -> int:
    """Return the forest's `max_features`: all inputs, unless the table is both long and wide."""
    return min(input_count, max(_MAX_VALUES_PER_TREE_LEVEL // row_count, 32))


def count_partitions(row_count: int, max_rows: int) -> int:
    """Return the number of partitions for which each has at most `max_rows` rows, overlap included."""
    return 1 if row_count <= max_rows else ceil(row_count * (1 + PARTITION_OVERLAP) / max_rows)


def find_over_budget_learners(row_count: int, input_count: int, target_count: int) -> dict[str, str]:
    """Map each base learner that would be too slow to the limit that the table exceeds."""
    max_pairs = _MAX_BOOSTED_PAIRS_ON_LONG_TABLES if row_count > _LONG_TABLE_ROWS else _MAX_BOOSTED_PAIRS
    if min(input_count, _MAX_BOOSTED_INPUTS) * target_count <= max_pairs:
        return {}
    return dict.fromkeys(["boosting", "trend-boosting"], f"over {max_pairs:,} pairs of an input and a target")


def estimate_auto_seconds(row_count: int, input_count: int, target_count: int) -> float:
    """Estimate the seconds of one fit on one core with AVX2.

    Boosting stops early on a noisy target, so its term is a typical value.
    """
    node_visits = count_forest_trees(row_count) * row_count * log2(row_count + 1)
    candidate_count = count_split_candidates(row_count, input_count)
    visit_nanoseconds = 22 + 5 * target_count + candidate_count * (0.7 + 0.5 * (target_count // 4))
    seconds = 0.03 + 1e-9 * node_visits * visit_nanoseconds
    specs = [SMOOTH_PROCESS, ROUGH_PROCESS, WHITENED_PROCESS]
    fit_count = FOLD_COUNT if needs_cross_fitting(row_count, input_count) else 1
    seconds += fit_count * sum(_estimate_process_seconds(spec, row_count, input_count) for spec in specs)
    seconds += 1e-9 * min(row_count, input_count) ** 3  # the SVDs for ridge regression and for whitening
    if not find_over_budget_learners(row_count, input_count, target_count):
        seconds += target_count * (0.01 + 2.5e-6 * row_count * (min(input_count, 60) + 15))
    return seconds


def _estimate_process_seconds(spec: GaussianProcessSpec, row_count: int, input_count: int) -> float:
    batch_size = min(spec.budget.batch_size, row_count)
    step_seconds = 2.5e-4 + 2e-8 * batch_size**2 * (1 + input_count / 250)
    partition_count = count_partitions(row_count, spec.max_partition_rows)
    size = row_count * (1 + PARTITION_OVERLAP) / partition_count if partition_count > 1 else row_count
    solve_seconds = partition_count * size**2 * (1.5e-8 + 1e-11 * size + 4e-11 * input_count)
    return spec.budget.count_steps(row_count) * step_seconds + solve_seconds
