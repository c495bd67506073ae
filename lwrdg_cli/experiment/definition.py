"""The definition of an experiment: its datasets, methods and tables, and the key of each fold result."""

import json
import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import product
from math import inf
from pathlib import Path
from threading import Lock
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from lwrdg_cli.datasets import Dataset, load_catalogued
from lwrdg_cli.datasets.catalogue import CATALOGUE, fetch_dataset, get_dataset_path
from lwrdg_cli.experiment.cross_validation import Folds
from lwrdg_cli.experiment.result_store import FoldResult
from lwrdg_cli.file_io import compute_digest, make_slug
from lwrdg_cli.methods.spec import Method

# A table is saved as NAME.csv, in the same directory as the run's files of these names.
_RESERVED_TABLE_NAMES = ("scores", "folds")
_SOURCE_DIGEST = re.compile(r"[0-9a-f]{16}")
_OPTIMISM_NOTE = "Optimistic, as k is the best on the test folds"


class FoldKey(str):
    """The key of one method's result on one fold, and its path in the store: DATA/FOLDS/METHOD/fold-N."""

    @classmethod
    def from_parts(cls, dataset_key: str, method_key: str, fold_index: int) -> FoldKey:
        """Join the parts of a key. `dataset_key` is DATA/FOLDS."""
        return cls(f"{dataset_key}/{method_key}/fold-{fold_index}")

    @property
    def dataset_key(self) -> str:
        """DATA/FOLDS."""
        return self.rsplit("/", 2)[0]

    @property
    def result_key(self) -> str:
        """DATA/FOLDS/METHOD, which all folds of one method share."""
        return self.rpartition("/")[0]

    def replace_method(self, method_key: str) -> FoldKey:
        """Return the key of another method's result on the same fold."""
        return FoldKey(f"{self.dataset_key}/{method_key}/{self.rpartition('/')[2]}")


def remove_library_versions(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a method's settings with an empty version for each released library. Source digests stay."""
    versions = dict.fromkeys(get_library_versions(settings), "")
    return {**settings, "code": settings.get("code", {}) | versions}


def get_library_versions(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the released libraries' versions in a method's settings, by module.

    The other entries of `settings["code"]` are digests of source code: the user's, or that of a package
    installed from a directory or from git.
    """
    code = settings.get("code", {})
    return {module: version for module, version in code.items() if not _SOURCE_DIGEST.fullmatch(version)}


@dataclass(frozen=True)
class ResolvedMethod:
    """A method, with the settings that determine its predictions frozen at the start of the run."""

    method: Method
    settings: dict[str, Any]

    @cached_property
    def cache_key(self) -> str:
        """The METHOD part of a key: the main settings in readable form, then a digest of all settings."""
        main_settings = [self.settings.get(name) for name in ("regressor", "weighting", "kernel")]
        digest = compute_digest(json.dumps(self.settings, sort_keys=True))
        return f"{make_slug(' '.join(filter(None, main_settings)))}-{digest}"

    @property
    def train_fraction(self) -> float:
        """The fraction of each training fold on which it is fitted."""
        return self.settings.get("train_fraction", 1.0)

    def apply_train_fraction(self, fraction: float) -> ResolvedMethod:
        """Return this method as a point of a learning curve. The fraction 1 leaves its key unchanged."""
        return self if fraction == 1 else replace(self, settings=self.settings | {"train_fraction": fraction})

    def adapt_to_dataset(self, source: LazyDataset) -> ResolvedMethod:
        """Return this method with the settings that apply only to the dataset `source`.

        Stored results without "missing_inputs" had means in place of NaN, even if the model takes NaN. The
        classes of scikit-learn have always received what their tags ask for.
        """
        path = self.method.import_path
        if source.has_missing_inputs and path and not path.startswith("sklearn."):
            return replace(self, settings=self.settings | {"missing_inputs": "passed"})
        return self

    def replace_library_versions(self, other_settings: Mapping[str, Any]) -> ResolvedMethod:
        """Return this method with the library versions of `other_settings`. Source digests stay."""
        other_versions = get_library_versions(other_settings)
        modules = other_versions.keys() & get_library_versions(self.settings).keys()
        if not modules:
            return self
        code = self.settings["code"] | {module: other_versions[module] for module in modules}
        return replace(self, settings=self.settings | {"code": code})


@dataclass(eq=False)
class LazyDataset:
    """A dataset whose checksum and shape are known at once, and whose values are read on demand."""

    sha256: str
    rows: int
    inputs: int
    targets: int
    reader: Callable[[], Dataset]  # it caches its result
    catalogue_name: str | None = None
    data_dir: Path | None = None
    categories: int = 0  # over all nominal inputs; catalogued datasets have too few to affect the cost
    has_missing_inputs: bool = False
    _lock: Lock = field(default_factory=Lock)

    @classmethod
    def from_user_dataset(cls, dataset: Dataset) -> LazyDataset:
        """Wrap a dataset that is already in memory."""
        return cls(
            sha256=dataset.digest,
            rows=len(dataset.inputs),
            inputs=dataset.inputs.shape[1],
            targets=dataset.targets.shape[1],
            reader=lambda: dataset,
            categories=dataset.category_count,
            has_missing_inputs=bool(dataset.inputs.isna().any(axis=None)),
        )

    @classmethod
    def from_catalogue(cls, name: str, data_dir: Path | None) -> LazyDataset:
        """Describe a catalogued dataset without reading its file."""
        entry = CATALOGUE[name]
        reader = cache(partial(load_catalogued, name, data_dir))
        return cls(
            entry.sha256,
            entry.row_count,
            entry.input_count,
            entry.target_count,
            reader,
            name,
            data_dir,
            has_missing_inputs=entry.has_missing_inputs,
        )

    @property
    def cache_key(self) -> str:
        """The DATA part of a key. It omits the name in the config, so renaming recomputes nothing."""
        return f"{self.catalogue_name or 'own'}-{self.sha256[:16]}"

    def verify_file(self, *, is_required: bool) -> None:
        """Fetch a catalogued file if `is_required`, and reject a modified file in any case."""
        if self.catalogue_name and (
            is_required or get_dataset_path(self.catalogue_name, self.data_dir).exists()
        ):
            fetch_dataset(self.catalogue_name, self.data_dir)

    def load_values(self) -> Dataset:
        """Return the values, which only the first call reads. Thread-safe."""
        with self._lock:
            return self.reader()


@dataclass(frozen=True, eq=False)
class SplitDataset:
    """A dataset with its folds: one row of the tables."""

    name: str  # with several seeds, such as "enb (seed 2)"
    source: LazyDataset
    folds: Folds
    curve: tuple[int, ...] = ()  # the fixed values of k for the methods that would otherwise tune it
    base_name: str | None = None  # the name that all seeds share; None if it is `name`
    skipped_methods: tuple[str, ...] = ()  # their names

    @property
    def train_fractions(self) -> tuple[float, ...]:
        """The fractions of each training fold to evaluate, in ascending order. The last is 1."""
        return (*self.folds.evaluation.train_fractions, 1.0)

    @cached_property
    def cache_key(self) -> str:
        """The DATA/FOLDS part of a key."""
        return f"{self.source.cache_key}/{self.folds.cache_key}"


@dataclass(frozen=True)
class NamedMethod:
    """A method with its name: one column of the tables."""

    name: str
    method: Method
    best_k_on_test: bool = False
    _resolved_by_k: dict[int | None, ResolvedMethod] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def get_curve_k_values(self, dataset: SplitDataset) -> tuple[int, ...]:
        """Return the fixed values of k to evaluate on `dataset`. The tables show the best of them."""
        if self.method.weighting and len(self.method.k) > 1 and dataset.curve:
            return dataset.curve
        return self.method.k if self.best_k_on_test else ()

    def resolve_method(self, k: int | None = None) -> ResolvedMethod:
        """Return the method, at a fixed `k` unless that is None. The first call freezes its settings."""
        if k not in self._resolved_by_k:
            method = self.method.model_copy(update={"k": (k,)}) if k else self.method
            self._resolved_by_k[k] = ResolvedMethod(method, method.get_settings())
        return self._resolved_by_k[k]

    def iter_fold_keys(
        self, dataset: SplitDataset, train_fraction: float | None = None
    ) -> Iterator[tuple[ResolvedMethod, dict[int, FoldKey]]]:
        """Yield the method at each k of its curve, with its keys on `dataset` by fold index.

        A `train_fraction` of None stands for each of the dataset's. A skipped method yields nothing.
        """
        if self.name in dataset.skipped_methods:
            return
        fold_indices = range(len(dataset.folds))
        fractions = [train_fraction] if train_fraction else dataset.train_fractions
        for fraction, k in product(fractions, self.get_curve_k_values(dataset) or [None]):
            method = self.resolve_method(k).adapt_to_dataset(dataset.source).apply_train_fraction(fraction)
            keys = {
                index: FoldKey.from_parts(dataset.cache_key, method.cache_key, index)
                for index in fold_indices
            }
            yield method, keys

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that the manifest records."""
        return self.resolve_method().settings | ({"best_k_on_test": True} if self.best_k_on_test else {})


class TableLayout(BaseModel):
    """The columns and tests of one table. Bold cells and ranks are per group.

    A group of two is a pair for Wilcoxon's test, and a larger group gets Friedman's. The first method
    of a pair is the one claimed to be better. An added method is paired with every other method.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str = Field(min_length=1)
    title: str = ""
    groups: list[list[str]]
    pairs: list[tuple[str, str]] = []
    added: list[str] = []  # the methods that an extending config added
    published: Literal[2, 3, 4, 5] | None = None  # the paper's table to compare with
    other_papers: list[str] = []  # the methods to show beside the scores that other papers have published
    posthoc: Literal["wilcoxon", "nemenyi"] = "wilcoxon"  # the test of all pairs
    note: str = ""

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if name.casefold() in _RESERVED_TABLE_NAMES:
            raise ValueError(f"{name!r} is reserved for the run's {name}.csv: give the table another name")
        return name

    @model_validator(mode="after")
    def _validate_groups(self) -> Self:
        if not self.groups or not all(self.groups):
            raise ValueError("`groups` needs at least one group, and each group at least one method")
        for names in (*self.groups, *self.pairs):
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"{duplicates[0]!r} occurs twice in one group or pair: name it once")
        return self

    def mark_optimistic(self, method_names: Container[str]) -> TableLayout:
        """Return a copy whose note names its columns in `method_names` as optimistic, and no others."""
        note = self.note.partition(_OPTIMISM_NOTE)[0].strip()
        column_names = dict.fromkeys(name for names in (*self.groups, self.added) for name in names)
        if names := [name for name in column_names if name in method_names]:
            suffix = "" if len(names) == len(column_names) > 2 else f": {', '.join(names)}"
            note = f"{note} {_OPTIMISM_NOTE}{suffix}.".strip()
        return self.model_copy(update={"note": note})


@dataclass(frozen=True)
class Experiment:
    """The datasets and methods to evaluate, and the tables to report."""

    name: str
    datasets: list[SplitDataset]
    methods: list[NamedMethod]
    tables: list[TableLayout]
    reuse: list[Path] = field(default_factory=list)
    # Scored from other programs' predictions: [method name][dataset name].
    external_results: dict[str, dict[str, list[FoldResult]]] = field(default_factory=dict)
    input_files: list[Path] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)  # as written, by file name

    @cached_property
    def required_folds(self) -> dict[SplitDataset, dict[int, dict[FoldKey, ResolvedMethod]]]:
        """The methods to evaluate, by [dataset][fold index][key]. Each key occurs once.

        Of several methods that differ only in `timeout`, and so share their keys, the longest applies.
        """
        required: dict[SplitDataset, dict[int, dict[FoldKey, ResolvedMethod]]] = {
            dataset: {} for dataset in self.datasets
        }
        first_by_key = {dataset.cache_key: dataset for dataset in reversed(self.datasets)}
        methods = sorted(self.methods, key=lambda named_method: named_method.method.timeout or inf)
        for dataset, named_method in product(self.datasets, methods):
            for method, keys in named_method.iter_fold_keys(dataset):
                for fold_index, key in keys.items():
                    required[first_by_key[dataset.cache_key]].setdefault(fold_index, {})[key] = method
        return required

    @property
    def fixed_k_families(self) -> list[dict[str, int]]:
        """The sets of methods that differ only in a fixed k, each as its values of k by method name."""
        families: dict[str, dict[str, int]] = {}
        for named_method in self.methods:
            if named_method.method.weighting and len(named_method.method.k) == 1:
                family = families.setdefault(str(named_method.settings | {"k": None}), {})
                family[named_method.name] = named_method.method.k[0]
        return [family for family in families.values() if len(set(family.values())) > 1]

    @property
    def has_learning_curves(self) -> bool:
        """Whether any dataset has `train_fractions`."""
        return any(len(dataset.train_fractions) > 1 for dataset in self.datasets)

    @property
    def has_curves(self) -> bool:
        """Whether the run writes curves over k."""
        return bool(self.fixed_k_families) or any(
            method.get_curve_k_values(dataset) for method in self.methods for dataset in self.datasets
        )
