"""The interface of a base learner: the regression problem that it gets, and the fit that it returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.models.auto.spectra import Spectrum
from lwrdg_cli.models.auto_budget import FOLD_COUNT
from lwrdg_cli.models.base import group_targets
from lwrdg_cli.splitters import Fold, GroupSplitter, PreshuffledSplitter, Splitter, TimeSeriesSplitter

_CONTIGUOUS_CLUSTER_COUNT = 30


class RegressionProblem(NamedTuple):
    """Standardised training data, with the splitter of its inner folds."""

    inputs: Floats  # [row, input]: z-scores, with no missing value and no constant column
    targets: Floats  # [row, target]: z-scores, with NaN for a missing value
    target_origins: Floats  # [target]: the z-score of the value 0
    splitter: Splitter
    seed: int
    spectrum: Spectrum | None = None  # among the untransformed inputs

    @property
    def is_forecast(self) -> bool:
        return isinstance(self.splitter, TimeSeriesSplitter)

    @property
    def rows_per_target(self) -> int:
        """The mean number of rows in which a target has a value."""
        return int(np.sum(~np.isnan(self.targets))) // max(self.targets.shape[1], 1)

    @property
    def cluster_ids(self) -> Ints | None:
        """[row]: each row's group or period, within which residuals correlate. None for independent rows."""
        if self.splitter.is_independent:
            return None
        if isinstance(self.splitter, GroupSplitter):
            return self.splitter.block_ids
        return self.splitter.block_ids * _CONTIGUOUS_CLUSTER_COUNT // self.splitter.block_count

    def make_folds(self, random_fold_count: int = FOLD_COUNT) -> list[Fold]:
        """Return `random_fold_count` random folds for independent rows, and otherwise the splitter's folds.

        With dependent rows the error depends on the folds, so all base learners must use the same ones.
        """
        if not self.splitter.is_independent:
            return self.splitter.split_folds(FOLD_COUNT)
        fold_ids = np.random.default_rng(self.seed).permutation(len(self.inputs)) % random_fold_count
        return [
            Fold(np.flatnonzero(fold_ids != fold_id), np.flatnonzero(fold_ids == fold_id))
            for fold_id in np.unique(fold_ids)
        ]

    def select_targets(self, block: TargetBlock) -> RegressionProblem:
        """Return the problem of one block of the targets. In it, an input may be constant."""
        if block.shape == self.targets.shape:
            return self
        return self._replace(
            inputs=self.inputs[block.rows],
            targets=self.targets[block.cells],
            target_origins=self.target_origins[block.columns],
            splitter=replace_single_block(self.splitter.select_rows(block.rows), len(block.rows)),
        )


def replace_single_block(splitter: Splitter, row_count: int) -> Splitter:
    """Return `splitter`, or random folds if all rows are of one group or time, which gives no fold."""
    return splitter if splitter.block_count > 1 else PreshuffledSplitter.from_row_count(row_count)


class TargetBlock(NamedTuple):
    """Targets that have a value in the same rows, and those rows."""

    rows: Ints
    columns: Ints

    @property
    def cells(self) -> tuple[Ints, ...]:
        """The index of this block in an array [row, target]."""
        return np.ix_(self.rows, self.columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)


def find_target_blocks(targets: Floats) -> list[TargetBlock]:
    """Partition the cells of `targets` [row, target] that are not NaN. A complete table is one block."""
    is_observed = ~np.isnan(targets)
    return [
        TargetBlock(np.flatnonzero(is_observed[:, columns[0]]), columns)
        for columns in group_targets(is_observed, 0)
    ]


class Predictor(Protocol):
    """A fitted model. Each is a named tuple of arrays, scalars and other such tuples."""

    def predict(self, queries: Floats, /) -> Floats:
        """Predict [query, target] from [query, input], or [variant, query, target] if it has variants."""


class BaseLearnerFit(NamedTuple):
    """A base learner's model, and its out-of-fold predictions of the training rows.

    A learner with `variants` makes several predictions, which the stack weights separately.
    """

    model: Predictor
    out_of_fold: Floats  # [row, target] or [variant, row, target]; NaN for a row that no fold tests
    variants: tuple[str, ...] = ()


type BaseLearner = Callable[[RegressionProblem], BaseLearnerFit]


class AveragedModel(NamedTuple):
    """The unweighted mean of several models."""

    models: Sequence[Predictor]

    def predict(self, queries: Floats) -> Floats:
        """Predict [query, target]."""
        return np.mean([model.predict(queries) for model in self.models], axis=0)


class BlockModel(NamedTuple):
    """One model for each block of the targets."""

    models: Sequence[Predictor]
    target_order: Ints  # [target]: its index among the targets of all `models`

    def predict(self, queries: Floats) -> Floats:
        """Predict [query, target] or [variant, query, target]."""
        return np.concatenate([model.predict(queries) for model in self.models], -1)[..., self.target_order]


def fit_blocks(learner: BaseLearner, problem: RegressionProblem) -> BaseLearnerFit:
    """Fit `learner`, which takes no missing target, on each block of the targets."""
    if not np.isnan(problem.targets).any():
        return learner(problem)
    blocks = find_target_blocks(problem.targets)
    fits = [learner(problem.select_targets(block)) for block in blocks]
    out_of_fold = np.full(fits[0].out_of_fold.shape[:-2] + problem.targets.shape, np.nan)
    for block, fit in zip(blocks, fits, strict=True):
        out_of_fold[..., block.rows[:, None], block.columns] = fit.out_of_fold
    target_order = np.argsort(np.concatenate([block.columns for block in blocks]))
    return BaseLearnerFit(
        BlockModel([fit.model for fit in fits], target_order), out_of_fold, fits[0].variants
    )
