"""A config's `evaluation`, and the folds that it defines on a dataset."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from lwrdg_cli.datasets import ColumnOptions, Dataset
from lwrdg_cli.errors import format_count
from lwrdg_cli.models.parameters import validate_choice
from lwrdg_cli.models.split_selection import Rows, SplitChoice, select_splitter
from lwrdg_cli.splitters import (
    SPLITTER_FACTORIES,
    Fold,
    GroupSplitter,
    RandomSplitter,
    SplitMetadata,
    Splitter,
    build_splitter,
)

LEAVE_ONE_OUT: Literal["leave-one-out"] = "leave-one-out"
MAX_TRAIN_FRACTIONS = 100
_MUTUALLY_EXCLUSIVE_KEYS = (("folds", "holdout"), ("split", "shuffle"))

type _SplitName = Annotated[
    str, AfterValidator(lambda name: validate_choice("split", name, SPLITTER_FACTORIES))
]


class Evaluation(BaseModel):
    """The cross-validation protocol. A None is inferred from the table. `seed` also seeds the models."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    split: _SplitName | None = None
    folds: int | Literal["leave-one-out"] | None = None
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31, strict=True)] = 1
    shuffle: bool | None = None
    train_fractions: tuple[float, ...] = ()  # of the learning curve: ascending, and without its last point, 1

    @field_validator("train_fractions", mode="before")
    @classmethod
    def _validate_train_fractions(cls, value: Any) -> list[float]:
        fractions = value if isinstance(value, list | tuple) else [value]
        if len(fractions) > MAX_TRAIN_FRACTIONS:
            raise ValueError(f"got {len(fractions):,} values; give at most {MAX_TRAIN_FRACTIONS}")
        for fraction in fractions:
            if isinstance(fraction, bool) or not isinstance(fraction, Real) or not 0 < float(fraction) <= 1:
                raise ValueError(f"got {fraction!r}; give numbers above 0 and up to 1, as in [0.25, 0.5, 1]")
        return sorted(set(map(float, fractions)) - {1})

    @field_validator("folds", mode="before")
    @classmethod
    def _validate_folds(cls, folds: object) -> object:
        if folds not in (None, LEAVE_ONE_OUT) and not (isinstance(folds, int) and folds >= 2):
            raise ValueError(f"got {folds!r}; give an integer from 2 up, or {LEAVE_ONE_OUT}")
        return folds

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        for first_key, second_key in _MUTUALLY_EXCLUSIVE_KEYS:
            if getattr(self, first_key) is not None and getattr(self, second_key) is not None:
                raise ValueError(f"give `{first_key}` or `{second_key}`, not both")
        return self

    def resolve_defaults(self) -> Evaluation:
        """Return a copy with the defaults for independent rows filled in, so that two can be compared."""
        split = self._get_stated_split(None) or "random"
        folds = None if self.holdout else self.folds or RandomSplitter.default_fold_count
        return self.model_copy(update={"split": split, "folds": folds, "shuffle": None})

    def apply_overrides(self, overrides: Evaluation | None) -> Evaluation:
        """Return a copy with the keys that `overrides` sets, and without the keys that those exclude."""
        values = overrides.model_dump(exclude_unset=True) if overrides else {}
        cleared = {key: None for keys in _MUTUALLY_EXCLUSIVE_KEYS if values.keys() & keys for key in keys}
        return self.model_copy(update=cleared | values)

    def make_folds(self, table: Dataset | SplitMetadata | int, options: ColumnOptions | None = None) -> Folds:
        """Split `table`, which was read with `options`. An integer is a number of independent rows."""
        split = self._get_stated_split(options)
        if isinstance(table, Dataset):
            rows = Rows(table.inputs, table.time, table.group)
            choice = select_splitter(rows, table.targets.to_numpy(), self.seed, split=split)
            return Folds(self, choice.splitter, choice)
        metadata = table if isinstance(table, SplitMetadata) else SplitMetadata(table)
        return Folds(self, build_splitter(split or "random", metadata, self.seed))

    def _get_stated_split(self, options: ColumnOptions | None) -> str | None:
        if self.shuffle is not None:
            return "random" if self.shuffle else "contiguous"
        split_by_column = options and ("group" if options.group else "time" if options.time else None)
        split_by_size = "random" if self.holdout is not None or self.folds == LEAVE_ONE_OUT else None
        return self.split or split_by_column or split_by_size


class Folds(Sequence[Fold]):
    """One dataset's folds. Their sizes are available without shuffling the rows, which loads numba."""

    def __init__(self, evaluation: Evaluation, splitter: Splitter, choice: SplitChoice | None = None) -> None:
        self.evaluation = evaluation
        self.splitter = splitter
        self.choice = choice or SplitChoice(splitter)
        if evaluation.holdout is not None:
            self.requested_count = 1
            self.test_slices = [splitter.get_holdout_slice(evaluation.holdout)]
        else:
            fold_count = evaluation.folds or splitter.default_fold_count
            self.requested_count = fold_count if isinstance(fold_count, int) else splitter.block_count
            self.test_slices = splitter.get_test_slices(self.requested_count)

    def __len__(self) -> int:
        return len(self.test_slices)

    def __getitem__(self, fold_index: Any) -> Any:
        return self.splitter.make_fold(self.test_slices[fold_index])

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The number of training rows and of test rows in each fold."""
        return [
            (self.splitter.count_training_rows(test_slice), test_slice.stop - test_slice.start)
            for test_slice in self.test_slices
        ]

    @property
    def protocol(self) -> str:
        """An identifier of all that determines the folds, except the seed."""
        holdout = self.evaluation.holdout
        size = f"{len(self)}-folds" if holdout is None else f"holdout-{holdout}"
        return f"{size}-{self.splitter.cache_key}"

    @property
    def cache_key(self) -> str:
        """The folds' part of a stored result's key."""
        return f"{self.protocol}-seed-{self.evaluation.seed}"

    @property
    def description(self) -> str:
        """A sentence that states the rows for which a score on these folds holds."""
        holdout = self.evaluation.holdout
        size = format_count(len(self), "fold") if holdout is None else f"a hold-out of {holdout:.0%}"
        target = self.splitter.generalisation_target.format(column=self.splitter.column)
        return f"The scores are for {target}: {size} {self.splitter.description}."

    def drop_group_column(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the inputs that models get under this split, or all if none would be left."""
        names = select_input_names(dataset, self.splitter)
        return (
            replace(dataset, inputs=dataset.inputs[names])
            if 0 < len(names) < dataset.inputs.shape[1]
            else dataset
        )


def select_input_names(dataset: Dataset, splitter: Splitter) -> list[str]:
    """Return the inputs without a nominal group column, whose labels say nothing about unseen groups.

    A numeric one stays, since it may also be a quantity.
    """
    group = splitter.column if isinstance(splitter, GroupSplitter) else None
    return [name for name, dtype in dataset.inputs.dtypes.items() if name != group or dtype != "category"]
