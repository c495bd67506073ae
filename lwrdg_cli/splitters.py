"""Splitters that partition rows into training and test rows, for cross-validation and for inner tuning.

A splitter puts indivisible blocks (rows, groups or timestamps) in an order. A test set is a slice of the
ordered rows that consists of whole blocks.
"""

from collections.abc import Callable
from functools import cached_property
from math import ceil
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from lwrdg_cli.datasets.date_parser import parse_time_column
from lwrdg_cli.engine.arrays import Bools, Ints
from lwrdg_cli.errors import UserError
from lwrdg_cli.file_io import compute_digest


class Fold(NamedTuple):
    """The indices of one fold's training and test rows."""

    train: Ints
    test: Ints


class SplitMetadata(NamedTuple):
    """What the splitters need to know of a table."""

    row_count: int
    times: pd.Series | None = None
    groups: pd.Series | None = None


class Splitter:
    """The base class. `block_ids` holds each row's block id, and the ids are consecutive from 0."""

    name: ClassVar[str]
    generalisation_target: ClassVar[str]  # the rows for which a score under this split holds
    description: ClassVar[str]  # completes "10 folds ..."
    block_noun: ClassVar[str] = "row"
    default_fold_count: ClassVar[int] = 10
    is_independent: ClassVar[bool] = False  # whether the rows are exchangeable with new rows
    is_imputed: Bools | None = None  # [row, target]: the target cells that tuning must not score

    def __init__(self, block_ids: Ints, column: str = "") -> None:
        self.block_ids = block_ids
        self.column = column  # the name of the column that defines the blocks, if any

    @property
    def block_count(self) -> int:
        """The number of blocks."""
        return len(self._block_offsets) - 1

    @property
    def cache_key(self) -> str:
        """The part of a stored result's key that identifies the order of the blocks, without the seed."""
        return f"{self.name}-{compute_digest(self.block_ids.astype('<i8').tobytes(), 8)}"

    def split_folds(self, fold_count: int) -> list[Fold]:
        """Return at most `fold_count` folds: fewer if there are fewer blocks, and none for one block."""
        return [self.make_fold(test_slice) for test_slice in self.get_test_slices(fold_count)]

    def get_test_slices(self, fold_count: int) -> list[slice]:
        """Return each fold's test rows, as a slice of the ordered rows."""
        return self._partition_blocks(0, fold_count) if self.block_count > 1 else []

    def get_holdout_slice(self, fraction: float) -> slice:
        """Return the slice of the ordered rows that holds the last `fraction` of the blocks."""
        test_block_count = min(max(round(self.block_count * fraction), 1), self.block_count - 1)
        return slice(int(self._block_offsets[-1 - test_block_count]), len(self.block_ids))

    def make_fold(self, test_slice: slice) -> Fold:
        """Return the fold that tests on `test_slice` of the ordered rows."""
        train = np.delete(self._row_order, test_slice)[self._block_offsets[0] :]
        return Fold(train, self._row_order[test_slice])

    def count_training_rows(self, test_slice: slice) -> int:
        """Count the training rows of the fold that tests on `test_slice`, without ordering the rows."""
        return int(len(self.block_ids) - self._block_offsets[0] - (test_slice.stop - test_slice.start))

    def select_rows(self, row_indices: Ints) -> Splitter:
        """Return a splitter of the same type for the rows `row_indices`, in that order."""
        return type(self)(_compute_dense_ranks(self.block_ids[row_indices]))

    def sample_test_rows(self, test_indices: Ints, max_count: int | None) -> Ints:
        """Return a representative sample of at most `max_count` of `test_indices`."""
        return test_indices[:: ceil(len(test_indices) / max_count)] if max_count else test_indices

    def _partition_blocks(self, first_block: int, fold_count: int) -> list[slice]:
        blocks = np.arange(first_block, self.block_count)
        return [
            slice(int(self._block_offsets[part[0]]), int(self._block_offsets[part[-1] + 1]))
            for part in np.array_split(blocks, min(fold_count, len(blocks)))
        ]

    @cached_property
    def _block_offsets(self) -> Ints:
        return np.append(0, np.bincount(self.block_ids).cumsum())

    @cached_property
    def _row_order(self) -> Ints:
        return np.argsort(self.block_ids, kind="stable")


class _FileOrderSplitter(Splitter):
    """A splitter whose blocks are single rows, in the file's order."""

    @classmethod
    def from_row_count(cls, row_count: int) -> Self:
        """Build the splitter for `row_count` rows."""
        return cls(np.arange(row_count))

    @property
    def cache_key(self) -> str:
        return self.name


class ContiguousSplitter(_FileOrderSplitter):
    """Folds of consecutive rows."""

    name = "contiguous"
    generalisation_target = "another segment of the file"
    description = "in the file's order"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_row_count, (len(self.block_ids),)  # small, since every task holds its splitter

    def select_rows(self, row_indices: Ints) -> Splitter:
        return self.from_row_count(len(row_indices))

    def sample_test_rows(self, test_indices: Ints, max_count: int | None) -> Ints:
        return test_indices[:max_count]


class PreshuffledSplitter(ContiguousSplitter):
    """Folds of consecutive rows that are assumed to be in random order."""

    is_independent = True


class RandomSplitter(Splitter):
    """Folds of consecutive rows after Weka's shuffle, which are exactly MULAN's folds."""

    name = "random"
    generalisation_target = "new rows like these"
    description = "drawn at random"
    is_independent = True

    def __init__(self, row_count: int, seed: int) -> None:
        super().__init__(np.arange(row_count))
        self.seed = seed

    @property
    def cache_key(self) -> str:
        return "shuffled"

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomSplitter, (len(self.block_ids), self.seed)

    def select_rows(self, row_indices: Ints) -> Splitter:
        return PreshuffledSplitter.from_row_count(len(row_indices))

    @cached_property
    def _row_order(self) -> Ints:
        # Imported late, so that planning does not load numba.
        from lwrdg_cli.engine.sampling import create_generator, shuffle_indices

        return shuffle_indices(len(self.block_ids), create_generator(self.seed))


class GroupSplitter(Splitter):
    """Folds of whole groups, in random order."""

    name = "group"
    generalisation_target = "rows of a new {column}"
    description = "of whole groups"
    block_noun = "group"

    @classmethod
    def from_groups(cls, groups: Any, seed: int) -> GroupSplitter:
        """Build the splitter from each row's group label. A row with no label is in no fold."""
        groups = pd.Series(groups)
        codes = pd.factorize(groups)[0]
        # numpy guarantees that the stream of RandomState never changes.
        block_ids = np.random.RandomState(seed % 2**32).permutation(codes.max() + 1)
        if (codes < 0).any():
            return PartlyLabelledGroupSplitter(np.append(block_ids + 1, 0)[codes], _get_column_name(groups))
        return cls(block_ids[codes], _get_column_name(groups))


class PartlyLabelledGroupSplitter(GroupSplitter):
    """Whole groups, without the unlabelled rows, which have block id 0.

    Such a row may belong to any group, so it would leak both as a training row and as a test row.
    """

    description = "of whole groups, without the rows that have no label"

    @property
    def cache_key(self) -> str:
        return f"{super().cache_key}-labelled"

    def select_rows(self, row_indices: Ints) -> Splitter:
        block_ids = self.block_ids[row_indices]
        return (GroupSplitter if block_ids.all() else type(self))(_compute_dense_ranks(block_ids))

    @cached_property
    def _block_offsets(self) -> Ints:
        return np.bincount(self.block_ids).cumsum()


class DuplicateGroupSplitter(GroupSplitter):
    """Random folds that keep the duplicates of a row together."""

    generalisation_target = RandomSplitter.generalisation_target
    description = "that keep duplicate rows together"
    block_noun = "distinct row"


class TimeSeriesSplitter(Splitter):
    """An expanding window: each fold trains on all rows before its test rows, and on no later row."""

    name = "time"
    generalisation_target = "rows of a later {column}"
    description = "forward in time"
    block_noun = "timestamp"
    default_fold_count = 5

    @classmethod
    def from_times(cls, times: Any) -> TimeSeriesSplitter:
        """Build the splitter from each row's time. A row with no time comes first, so it is never tested."""
        times = parse_time_column(times)
        ranks = times.rank(method="dense").fillna(0).to_numpy()
        return cls(_compute_dense_ranks(ranks), _get_column_name(times))

    def get_test_slices(self, fold_count: int) -> list[slice]:
        # The first third is never tested: a fit on fewer rows would say little about a fit on all rows.
        return self._partition_blocks(ceil(self.block_count / 3), fold_count) if self.block_count > 1 else []

    def make_fold(self, test_slice: slice) -> Fold:
        return Fold(self._row_order[: test_slice.start], self._row_order[test_slice])

    def count_training_rows(self, test_slice: slice) -> int:
        return test_slice.start


class ForwardSplitter(_FileOrderSplitter, TimeSeriesSplitter):
    """An expanding window over the rows in the file's order, for a series with no time column."""

    name = "forward"
    generalisation_target = "later rows"
    description = "forward in the file's order"
    block_noun = "row"


# By the value of `--split`. A factory returns None if the table lacks the column that it needs.
SPLITTER_FACTORIES: dict[str, Callable[[SplitMetadata, int], Splitter | None]] = {
    "random": lambda metadata, seed: RandomSplitter(metadata.row_count, seed),
    "contiguous": lambda metadata, seed: ContiguousSplitter.from_row_count(metadata.row_count),
    "forward": lambda metadata, seed: ForwardSplitter.from_row_count(metadata.row_count),
    "time": lambda metadata, seed: (
        None if metadata.times is None else TimeSeriesSplitter.from_times(metadata.times)
    ),
    "group": lambda metadata, seed: (
        None if metadata.groups is None else GroupSplitter.from_groups(metadata.groups, seed)
    ),
}


def build_splitter(split: str, metadata: SplitMetadata, seed: int) -> Splitter:
    """Build the splitter named `split`, or raise UserError if the table cannot be split in that way."""
    splitter = SPLITTER_FACTORIES[split](metadata, seed)
    if splitter is None or splitter.block_count < 2:
        raise UserError(
            f"a split by {split} needs a column with at least two values: name it with --{split} "
            f"(in a config, `{split}:` beside the dataset's path)"
        )
    return splitter


def _get_column_name(column: pd.Series) -> str:
    return "" if column.name is None else str(column.name)


def _compute_dense_ranks(values: Any) -> Ints:
    return np.unique(values, return_inverse=True)[1].astype(np.int64)
