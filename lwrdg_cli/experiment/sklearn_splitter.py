"""The folds of a run as a scikit-learn splitter. Planning must not import this: it loads scikit-learn."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils.metadata_routing import MetadataRequest

from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.cross_validation import LEAVE_ONE_OUT, Evaluation, Folds
from lwrdg_cli.splitters import Fold, RandomSplitter, SplitMetadata, TimeSeriesSplitter

_SPLITS_WITH_GROUPS = ("time", "group")


class CrossValidation(BaseCrossValidator):
    """The folds of `lwrdg run`, as a scikit-learn splitter. The defaults give MULAN's and the paper's.

    Parameters
    ----------
    folds : int or "leave-one-out", default=None
        The number of folds. None is 10, or 5 forward in time.
    seed : int, default=1
        The seed of the shuffle. To get a run's scores, give the model the same `random_state`.
    split : {"random", "contiguous", "time", "group"}, default="random"
        For "time" and "group", give each row's time or group as `groups`. Under metadata routing, these two
        request `groups`.
    holdout : float, default=None
        In place of `folds`, one test set of this fraction.

    Examples
    --------
    >>> from lwrdg_cli import CrossValidation
    >>> [test.tolist() for train, test in CrossValidation(3).split(range(10))]
    [[6, 9, 7, 8], [4, 2, 0], [3, 1, 5]]
    """

    def __init__(
        self, folds: Any = None, *, seed: int = 1, split: str = "random", holdout: float | None = None
    ) -> None:
        self.evaluation = Evaluation(folds=folds, seed=seed, split=split, holdout=holdout)

    def __repr__(self) -> str:
        parameters = self.evaluation.model_dump(exclude_none=True)
        return f"CrossValidation({', '.join(f'{key}={value!r}' for key, value in parameters.items())})"

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[Fold]:
        """Yield each fold's training and test indices. Bagging depends on the training indices' order."""
        return iter(self._make_folds(X, groups))

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds. With no data, return the number for a table with enough rows."""
        if X is not None or groups is not None:
            return len(self._make_folds(groups if X is None else X, groups))
        evaluation = self.evaluation
        if evaluation.folds == LEAVE_ONE_OUT:
            raise UserError(f"X is None, but the number of folds of {LEAVE_ONE_OUT} depends on it: give X")
        splitter_type = TimeSeriesSplitter if evaluation.split == "time" else RandomSplitter
        return 1 if evaluation.holdout else evaluation.folds or splitter_type.default_fold_count

    def get_metadata_routing(self) -> MetadataRequest:
        """Request `groups` for `split`, if the split is by time or by group."""
        request = MetadataRequest(owner=self)
        if self.evaluation.split in _SPLITS_WITH_GROUPS:
            request.split.add_request(param="groups", alias=True)
        return request

    def _make_folds(self, X: Any, groups: Any) -> Folds:
        row_count = X.shape[0] if hasattr(X, "shape") else len(X)
        column = None if groups is None else pd.Series(groups)
        split = self.evaluation.split
        if split in _SPLITS_WITH_GROUPS and (column is None or len(column) != row_count):
            received = "is None" if column is None else f"has {len(column)} values"
            raise UserError(f"groups {received}; split={split!r} needs the {split} of all {row_count} rows")
        return self.evaluation.make_folds(SplitMetadata(row_count, column, column))
