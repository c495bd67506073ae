"""The ranks and statistical tests of one table, in the paper's form and in the standard form.

The paper's form uses the scores as printed, and the standard form the unrounded scores.
The results of a test with too few datasets are NaN.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from math import inf, isnan, nan

import numpy as np
import pandas as pd

from lwrdg_cli.engine.arrays import Floats
from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.definition import TableLayout
from lwrdg_cli.methods.registry import PAPER_METHODS
from lwrdg_cli.report import statistics
from lwrdg_cli.report.render import format_number, select_number_format
from lwrdg_cli.report.statistics import MIN_DATASET_COUNT, apply_holm_correction, compute_differences

DEFAULT_ROPE = 0.01


def resolve_rope(posthoc: str | None, rope: float | None) -> float | None:
    """Return the half-width of the region of practical equivalence, or None without the Bayesian test."""
    if rope is None:
        return DEFAULT_ROPE if posthoc == "bayesian" else None
    if not 0 < rope < inf:
        raise UserError(f"--rope {rope:g} is not a positive, finite number: use one such as {DEFAULT_ROPE}")
    if posthoc != "bayesian":
        raise UserError(f"--rope {rope:g} applies only to the Bayesian test: add --posthoc bayesian")
    return rope


def split_seed(name: str) -> tuple[str, str]:
    """Split a row name such as `enb (seed 2)` into dataset and seed. The seed of any other name is empty."""
    match = re.fullmatch(r"(.*) \(seed (\d+)\)", name)
    return (match[1], match[2]) if match else (name, "")


def strip_seed(name: str) -> str:
    """Return the dataset of a row name such as `enb (seed 2)`."""
    return split_seed(name)[0]


@dataclass(frozen=True)
class ScoreTable:
    """The scores of several methods on several datasets, under one metric."""

    table: pd.DataFrame  # [dataset, method]; NaN for a missing score
    metric_label: str = "aRRMSE"
    higher_is_better: bool = False
    failed: frozenset[tuple[str, str]] = field(default_factory=frozenset)  # (dataset, method)
    pooled_datasets: Sequence[str] = ()  # their folds are too small to score separately
    deviations: pd.DataFrame | None = None  # standard deviations, if the scores are means over seeds

    @property
    def datasets(self) -> list[str]:
        """The names of the rows."""
        return list(self.table.index)

    @property
    def sign(self) -> int:
        """The factor that converts a score to a loss, for which lower is better."""
        return -1 if self.higher_is_better else 1

    def average_seeds(self) -> ScoreTable:
        """Merge the rows named like `enb (seed 2)` by dataset, as seeds are not independent evidence."""
        datasets = [strip_seed(name) for name in self.datasets]
        if len(set(datasets)) == len(datasets):
            return self
        groups = self.table.groupby(datasets, sort=False)
        return replace(
            self,
            table=groups.mean(skipna=False),
            deviations=groups.std(skipna=False),
            failed=frozenset((strip_seed(dataset), method) for dataset, method in self.failed),
            pooled_datasets=list(dict.fromkeys(map(strip_seed, self.pooled_datasets))),
        )

    @cached_property
    def number_format(self) -> str:
        """The format of all scores, and of their deviations and differences."""
        return select_number_format(self.table.to_numpy(np.float64).flat)

    def format_value(self, value: float, sign: str = "") -> str:
        """Format a score, a deviation or a difference."""
        return format_number(value, sign, self.number_format)

    def round_as_printed(self, scores: Floats) -> Floats:
        """Round `scores` as `format_value` does. `np.round` differs from it on some halves."""
        rounded = [float(format(score, self.number_format)) for score in scores.ravel().tolist()]
        return np.array(rounded).reshape(scores.shape)

    def format_cell(self, dataset: str, method: str, score: float) -> str:
        """Format `score`, followed by its standard deviation if it has one, or return `failed`."""
        if (dataset, method) in self.failed:
            return "failed"
        deviation = nan if self.deviations is None else self.deviations.at[dataset, method]
        suffix = "" if isnan(deviation) else f" ± {self.format_value(deviation)}"
        return self.format_value(score) + suffix

    def get_losses(self, methods: Sequence[str]) -> Floats:
        """Return the scores [dataset, method] of `methods`, negated if higher is better."""
        return self.sign * np.column_stack([self._columns[method] for method in methods])

    def get_complete_losses(self, methods: Sequence[str]) -> tuple[Floats, list[str]]:
        """Return the losses on the datasets where all `methods` have one, and the other datasets' names."""
        losses = self.get_losses(methods)
        is_incomplete = np.isnan(losses).any(axis=1)
        return losses[~is_incomplete], list(self.table.index[is_incomplete])

    def has_scores(self, method: str) -> bool:
        """Return whether `method` has a score on any dataset."""
        return not np.isnan(self._columns[method]).all()

    @cached_property
    def _columns(self) -> dict[str, Floats]:
        return dict(zip(self.table.columns, self.table.to_numpy(np.float64).T, strict=True))


@dataclass(frozen=True)
class FriedmanResult:
    """The average rank of each method of a group, and Friedman's test of those ranks."""

    ranks: dict[str, float]
    statistic: float = nan
    p: float = nan


@dataclass(frozen=True)
class Ranking:
    """A group's results in both forms."""

    methods: list[str]  # without those that have no score, which would exclude every dataset
    dataset_count: int
    excluded_datasets: list[str]
    paper: FriedmanResult
    standard: FriedmanResult


@dataclass(frozen=True)
class PairTest:
    """Wilcoxon's signed-rank test of two methods."""

    first: str
    second: str
    excluded_datasets: list[str]
    differences: Floats = field(compare=False)  # [dataset]: the first method's loss minus the second's
    outcomes: tuple[int, int, int]  # the first method's wins, ties and losses
    median: float  # of first - second
    interval: tuple[float, float]  # of that median
    paper_p: float
    p: float

    @property
    def dataset_count(self) -> int:
        """The number of datasets on which both methods have a score."""
        return sum(self.outcomes)


@dataclass(frozen=True)
class PosthocResult:
    """The adjusted tests of all pairs of methods, on one set of datasets."""

    ranks: dict[str, float]  # ascending
    test_name: str
    adjusted_p: Floats  # [method, method], in the order of `ranks`
    pair_tests: list[PairTest]  # of the upper triangle of `adjusted_p`, row by row
    dataset_count: int
    excluded_datasets: list[str]


@dataclass(frozen=True)
class Comparison:
    """The tests that `layout` specifies, computed from `scores` on first use."""

    layout: TableLayout
    scores: ScoreTable
    rope: float | None = None  # see `resolve_rope`

    @property
    def title(self) -> str:
        """The layout's title, or else its name."""
        return self.layout.title or self.layout.name

    @property
    def is_paper_table(self) -> bool:
        """Whether the table is one of the paper's, which alone show the paper's form of the tests."""
        return self.layout.published is not None or set(self.methods) <= set(PAPER_METHODS)

    @cached_property
    def methods(self) -> list[str]:
        """The methods of all groups, then the added methods."""
        groups = (*self.layout.groups, self.layout.added)
        return list(dict.fromkeys(method for group in groups for method in group))

    @cached_property
    def groups(self) -> list[list[str]]:
        """The layout's groups. If there is only one, it includes the added methods."""
        return [self.methods] if len(self.layout.groups) == 1 else self.layout.groups

    @cached_property
    def ungrouped_methods(self) -> list[str]:
        """The added methods of a table with several groups."""
        return [method for method in self.methods if not any(method in group for group in self.groups)]

    @cached_property
    def rankings(self) -> list[Ranking]:
        """One ranking for each group and, if there are ungrouped methods, a last one of all methods."""
        groups = [*self.groups, self.methods] if self.ungrouped_methods else self.groups
        return [_rank_group(self.scores, group) for group in groups]

    @cached_property
    def friedman_tests(self) -> list[tuple[Ranking, float]]:
        """Each ranking of three or more methods, with its Holm-adjusted p-value."""
        rankings = [ranking for ranking in self.rankings if len(ranking.methods) > 2]
        adjusted_p = apply_holm_correction([ranking.standard.p for ranking in rankings])
        return list(zip(rankings, adjusted_p, strict=True))

    @cached_property
    def pair_tests(self) -> list[tuple[PairTest, float]]:
        """The test of each group of two, explicit pair and added method, with its Holm-adjusted p-value.

        The pairs with an added method form a separate family from those that the table had before.
        """
        pairs = [(group[0], group[1]) for group in self.layout.groups if len(group) == 2] + self.layout.pairs
        for added in self.layout.added:
            pairs += [
                (added, other) for other in self.methods if other != added and (other, added) not in pairs
            ]
        tests = [_compare_pair(self.scores, first, second) for first, second in dict.fromkeys(pairs)]
        adjusted_p = np.array([test.p for test in tests])
        has_added = np.array([bool({test.first, test.second} & {*self.layout.added}) for test in tests], bool)
        for family in (has_added, ~has_added):
            adjusted_p[family] = apply_holm_correction(adjusted_p[family].tolist())
        return list(zip(tests, adjusted_p.tolist(), strict=True))

    @cached_property
    def bayesian_tests(self) -> list[tuple[PairTest, tuple[float, float, float]]]:
        """Each tested pair, or else all pairs, with the probabilities of a win, equivalence and a loss."""
        if self.rope is None:
            return []
        tests = [test for test, _ in self.pair_tests] or [
            _compare_pair(self.scores, first, second) for first, second in combinations(self.methods, 2)
        ]
        results = []
        for test in tests:
            probabilities = (nan, nan, nan)
            if test.dataset_count >= MIN_DATASET_COUNT:
                probabilities = statistics.compute_bayesian_signed_rank(test.differences, self.rope)
            results.append((test, probabilities))
        return results

    @cached_property
    def posthoc(self) -> PosthocResult | None:
        """The separate family of tests behind the critical-difference diagram; None with too little data."""
        ranking = _rank_group(self.scores, self.methods)
        if len(ranking.methods) < 2 or ranking.dataset_count < MIN_DATASET_COUNT:
            return None
        ranks = dict(sorted(ranking.standard.ranks.items(), key=lambda item: item[1]))
        scores = replace(self.scores, table=self.scores.table.drop(ranking.excluded_datasets))
        tests = [_compare_pair(scores, first, second) for first, second in combinations(ranks, 2)]
        if self.layout.posthoc == "nemenyi":
            rank_differences = np.subtract.outer(list(ranks.values()), list(ranks.values()))
            adjusted_p = statistics.compute_nemenyi_p(rank_differences, len(ranks), ranking.dataset_count)
        else:
            upper_triangle = np.zeros((len(ranks), len(ranks)))
            upper_triangle[np.triu_indices(len(ranks), 1)] = apply_holm_correction([test.p for test in tests])
            adjusted_p = upper_triangle + upper_triangle.T + np.eye(len(ranks))
        return PosthocResult(
            ranks, self.layout.posthoc, adjusted_p, tests, ranking.dataset_count, ranking.excluded_datasets
        )


def _rank_group(scores: ScoreTable, group: list[str]) -> Ranking:
    methods = [method for method in group if scores.has_scores(method)]
    losses, excluded_datasets = scores.get_complete_losses(methods or group)
    paper = _run_friedman_test(methods, scores.round_as_printed(losses), correct_ties=False)
    standard = _run_friedman_test(methods, losses, correct_ties=True)
    return Ranking(methods, len(losses), excluded_datasets, paper, standard)


def _run_friedman_test(methods: list[str], losses: Floats, *, correct_ties: bool) -> FriedmanResult:
    if len(methods) < 2 or not len(losses):
        return FriedmanResult({})
    ranks = statistics.rank_rows(losses)
    average_ranks = dict(zip(methods, ranks.mean(axis=0).tolist(), strict=True))
    if len(losses) < MIN_DATASET_COUNT:
        return FriedmanResult(average_ranks)
    return FriedmanResult(average_ranks, *statistics.compute_friedman_test(ranks, correct_ties=correct_ties))


def _compare_pair(scores: ScoreTable, first: str, second: str) -> PairTest:
    losses, excluded_datasets = scores.get_complete_losses([first, second])
    differences = compute_differences(*losses.T)
    # In the paper's form, rounding error breaks ties. Without it, the paper's p-value of 0.005 becomes 0.006.
    printed_differences = np.subtract(*scores.round_as_printed(losses).T)
    is_testable = len(differences) >= MIN_DATASET_COUNT
    return PairTest(
        first,
        second,
        excluded_datasets,
        differences,
        outcomes=(int((differences < 0).sum()), int((differences == 0).sum()), int((differences > 0).sum())),
        median=float(np.median(scores.sign * differences)) if len(differences) else nan,
        interval=statistics.compute_median_interval(scores.sign * differences),
        paper_p=statistics.compute_one_sided_wilcoxon_p(printed_differences) if is_testable else nan,
        p=statistics.compute_two_sided_wilcoxon_p(differences) if is_testable else nan,
    )
