"""Planning: find the fold results that exist, and group the remaining folds into tasks."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil
from typing import Any

from lwrdg_cli.errors import UserError, format_count, format_list
from lwrdg_cli.experiment.definition import (
    Experiment,
    FoldKey,
    NamedMethod,
    ResolvedMethod,
    SplitDataset,
    get_library_versions,
)
from lwrdg_cli.experiment.result_store import Failure, FoldResult, Outcome, ResultSource, ResultStore
from lwrdg_cli.experiment.run_directory import ReusedRun
from lwrdg_cli.methods.cost import FoldShape, estimate_seconds, get_batch_key
from lwrdg_cli.splitters import Splitter

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """The methods that share their computation on one fold. Small: the dataset is sent separately."""

    data_key: str  # the dataset's `LazyDataset.cache_key`
    splitter: Splitter
    test_slice: slice  # identifies the fold to the splitter
    seed: int
    methods: dict[FoldKey, ResolvedMethod]  # by the key of the result
    shape: FoldShape
    thread_count: int = 1

    @property
    def dataset_key(self) -> str:
        """The DATA/FOLDS part of its keys."""
        return next(iter(self.methods)).dataset_key

    @cached_property
    def estimated_seconds(self) -> float:
        """The estimated time on one core."""
        return estimate_seconds([resolved.method for resolved in self.methods.values()], *self.shape)

    @property
    def runs_user_code(self) -> bool:
        """Whether any of its methods has an import path."""
        return any(resolved.method.import_paths for resolved in self.methods.values())

    @property
    def timeout(self) -> float | None:
        """The limit in seconds. A method that has one shares its task with no other."""
        return next(iter(self.methods.values())).method.timeout

    @property
    def train_fraction(self) -> float:
        """The fraction of the training fold on which all its methods are fitted."""
        return next(iter(self.methods.values())).train_fraction

    @property
    def is_isolated(self) -> bool:
        """Whether it needs a worker process that can crash or be killed. Such a task has one thread."""
        return self.runs_user_code or self.timeout is not None

    def select_methods(self, keys: Sequence[FoldKey]) -> Task:
        """Return the task that computes only `keys`."""
        return replace(self, methods={key: self.methods[key] for key in keys})

    def make_failures(self, message: str, traceback: str = "") -> list[Outcome]:
        """Return the same failure for each of its methods."""
        return [Failure(key, message, traceback) for key in self.methods]

    def make_timeout_failures(self) -> list[Outcome]:
        """Return the outcomes of a task that has exceeded its timeout."""
        assert self.timeout is not None
        return [Failure.from_timeout(key, self.timeout) for key in self.methods]


@dataclass(frozen=True)
class Plan:
    """The existing results of an experiment, and the tasks that compute the others.

    `stored` and `reused` are indexed by the key that the experiment requires. A result that was computed
    with other library versions keeps its original key and settings.
    """

    experiment: Experiment
    stored: dict[FoldKey, FoldResult]
    reused: dict[FoldKey, FoldResult]
    timed_out: dict[FoldKey, Failure]  # in an earlier run, with at least the present `timeout`
    discarded_keys: list[str]  # of the stored results that --fresh replaces
    tasks: list[Task]
    sources: list[ResultSource]  # the store, then the `reuse` directories
    is_fresh: bool

    @cached_property
    def pending_keys(self) -> set[FoldKey]:
        """The keys of the results to compute."""
        return {key for task in self.tasks for key in task.methods}

    def list_pending_methods(self) -> list[str]:
        """Return the names of the methods that have a fold to compute."""
        return [
            method.name
            for method in self.experiment.methods
            if self.tasks and any(self._find_pending(method, dataset) for dataset in self.experiment.datasets)
        ]

    def format_summary(self) -> str:
        """Return the numbers of stored, reused, timed-out and pending folds."""
        reused = f", {len(self.reused)} reused" if self.reused else ""
        timed_out = f", {len(self.timed_out)} timed out" if self.timed_out else ""
        return f"Folds: {len(self.stored)} stored{reused}{timed_out}, {len(self.pending_keys)} to compute"

    def describe_other_versions(self) -> list[str]:
        """Return a line for each set of other library versions that computed some of the existing results."""
        counts = Counter(
            ", ".join(
                f"{module} {version}" for module, version in get_library_versions(result.settings).items()
            )
            for key, result in (self.stored | self.reused).items()
            if result.key != key
        )
        return [
            f"Using {format_count(count, 'fold')} computed with other library versions ({versions}); "
            "--fresh recomputes"
            for versions, count in counts.items()
        ]

    def _find_pending(self, named_method: NamedMethod, dataset: SplitDataset) -> ResolvedMethod | None:
        """Return the method, or the first point of its curve, that has a fold of `dataset` to compute."""
        for method, keys in named_method.iter_fold_keys(dataset):
            if not self.pending_keys.isdisjoint(keys.values()):
                return method
        return None

    def describe_unused_results(self) -> list[str]:
        """Describe, for each source and pending method, how the most similar unused result's key differs."""
        if self.is_fresh:
            return ["Not used: any stored or reusable result, because of --fresh"]
        required_keys = [*self.pending_keys, *(result.key for result in (self.stored | self.reused).values())]
        required_results = {FoldKey(key).result_key for key in required_keys}
        dataset_names = defaultdict(list)
        for source in self.sources if self.tasks else []:
            index = source.index_settings()
            unused = {
                result_key: index[result_key] for result_key in index if result_key not in required_results
            }
            for dataset, named_method in product(self.experiment.datasets, self.experiment.methods):
                method = self._find_pending(named_method, dataset)
                if method and (differences := _find_smallest_difference(dataset, method, unused)):
                    dataset_names[source.directory, named_method.name, differences].append(dataset.name)
        return [
            f"Not used for {method_name} on {format_list(names)}: "
            f"the closest result in {directory} differs in {differences}"
            for (directory, method_name, differences), names in dataset_names.items()
        ]


def make_plan(
    experiment: Experiment, store: ResultStore | None, *, fresh: bool = False, needs_predictions: bool = False
) -> Plan:
    """Look up each required fold in the store and then in the `reuse` directories. Writes nothing."""
    required = {
        key: method
        for by_fold in experiment.required_folds.values()
        for methods in by_fold.values()
        for key, method in methods.items()
    }
    sources: list[ResultSource] = []
    stored: dict[FoldKey, FoldResult] = {}
    reused: dict[FoldKey, FoldResult] = {}
    discarded_keys = []
    if store:
        sources.append(store)
        if fresh:  # reading them first protects a result of a newer format from removal
            discarded_keys = [result.key for _, result in _iter_matches(store, required, exhaustive=True)]
            discarded_keys += [key for key in required if store.read_timeout(key)]
        else:
            stored = dict(_iter_matches(store, required))
    for directory in [] if fresh else experiment.reuse:
        if missing := {key: required[key] for key in required if key not in stored and key not in reused}:
            sources.append(ReusedRun(directory))
            reused.update(_iter_matches(sources[-1], missing))
    if reused and needs_predictions:
        _log.info("`reuse` has no predictions, so --save-predictions computes its %d folds too", len(reused))
        reused = {}
    timed_out = {}
    if store and not fresh:
        for key in required.keys() - stored.keys() - reused.keys():
            if (timeout := required[key].method.timeout) and store.read_timeout(key) >= timeout:
                timed_out[key] = Failure.from_timeout(key, timeout)
    tasks = plan_tasks(experiment, stored.keys() | reused.keys() | timed_out.keys())
    plan = Plan(experiment, stored, reused, timed_out, discarded_keys, tasks, sources, fresh)
    _validate_pending_methods(plan)
    return plan


def plan_tasks(experiment: Experiment, finished_keys: Container[str]) -> list[Task]:
    """Return the tasks by dataset, the cheapest dataset first, so an interrupted run leaves complete ones."""
    tasks_by_dataset = [
        sorted(iter_tasks(dataset, by_fold, finished_keys), key=lambda task: -task.estimated_seconds)
        for dataset, by_fold in experiment.required_folds.items()
    ]
    return [task for tasks in sorted(tasks_by_dataset, key=sum_estimated_seconds) for task in tasks]


def sum_estimated_seconds(tasks: Sequence[Task]) -> float:
    """Return the estimated time of `tasks` on one core."""
    return sum(task.estimated_seconds for task in tasks)


def iter_tasks(
    dataset: SplitDataset, by_fold: dict[int, dict[FoldKey, ResolvedMethod]], finished_keys: Container[str]
) -> Iterator[Task]:
    """Yield the tasks for the unfinished methods of `by_fold`, which is indexed by [fold index][key]."""
    source = dataset.source
    folds = dataset.folds
    for fold_index, (training_row_count, test_row_count) in enumerate(folds.sizes):
        batches: dict[tuple[float, Hashable], dict[FoldKey, ResolvedMethod]] = defaultdict(dict)
        for key, resolved in by_fold.get(fold_index, {}).items():
            if key not in finished_keys:
                batch_key = None if resolved.method.timeout else get_batch_key(resolved.method)
                batches[resolved.train_fraction, batch_key or key][key] = resolved
        for (fraction, _), methods in batches.items():
            row_count = ceil(fraction * training_row_count)
            shape = FoldShape(row_count, test_row_count, source.inputs, source.targets, source.categories)
            yield Task(
                source.cache_key,
                folds.splitter,
                folds.test_slices[fold_index],
                folds.evaluation.seed,
                methods,
                shape,
            )


def _iter_matches(
    source: ResultSource, required: Mapping[FoldKey, ResolvedMethod], *, exhaustive: bool = False
) -> Iterator[tuple[FoldKey, FoldResult]]:
    """Yield each required key with its result in `source`, which may differ in library versions only.

    The installed versions have priority, then the newest. With `exhaustive`, yield those of all versions.
    """
    remaining = {}
    for key, method in required.items():
        if result := source.read_result(key):
            yield key, result
        if (exhaustive or not result) and get_library_versions(method.settings):
            remaining[key] = method
    if not remaining:  # indexing a store reads a file of each method in it
        return
    by_versions = {
        str(get_library_versions(settings)): settings for settings in source.index_settings().values()
    }
    newest_first = sorted(
        by_versions, key=lambda text: list(map(int, re.findall(r"\d+", text))), reverse=True
    )
    for key, method in remaining.items():
        for versions in newest_first:
            equivalent = method.replace_library_versions(by_versions[versions])
            if equivalent != method and (
                result := source.read_result(key.replace_method(equivalent.cache_key))
            ):
                yield key, replace(result, settings=equivalent.settings)
                if not exhaustive:
                    break


def _find_smallest_difference(
    dataset: SplitDataset, method: ResolvedMethod, unused: Mapping[str, dict[str, Any]]
) -> str:
    """Describe the differing parts of the most similar key in `unused`; empty if no result is related.

    A result is related if it has the same data and folds, or the same regressor and catalogue name (all
    user datasets share one). Library versions are no reason to reject a result, and are left out.
    """
    data_key = dataset.source.cache_key
    data_prefix = data_key.rpartition("-")[0] + "-"
    candidates = []
    for result_key, settings in unused.items():
        if not result_key.startswith(data_prefix):
            continue
        stored_data_key, stored_folds_key, _ = result_key.split("/")
        differences = _list_differences(
            {"data": stored_data_key, "folds": stored_folds_key},
            {"data": data_key, "folds": dataset.folds.cache_key},
        )
        is_other_regressor = settings.get("regressor") != method.settings["regressor"]
        if not is_other_regressor:
            differences += _list_differences(
                settings, method.replace_library_versions(settings).settings, "method."
            )
        elif not differences:
            differences = _list_differences(
                settings.get("regressor"), method.settings["regressor"], "method.regressor"
            )
        else:
            continue
        candidates.append((is_other_regressor, len(differences), ", ".join(differences)))
    _, _, description = min(candidates, default=(False, 0, ""))
    return description


def _list_differences(stored: Any, required: Any, path: str = "") -> list[str]:
    """Describe each value that differs between two nested mappings, with its dotted path."""
    if isinstance(stored, dict) and isinstance(required, dict):
        return [
            difference
            for name in stored | required
            for difference in _list_differences(stored.get(name), required.get(name), f"{path}{name}.")
        ]
    stored_text, required_text = json.dumps(stored), json.dumps(required)
    return (
        [] if stored_text == required_text else [f"{path.rstrip('.')} ({stored_text}, now {required_text})"]
    )


def _validate_pending_methods(plan: Plan) -> None:
    """Build each pending method with user-supplied code or parameters, so that it fails before any work."""
    pending_names = plan.list_pending_methods()
    for named_method in plan.experiment.methods:
        method = named_method.method
        if named_method.name in pending_names and (method.import_paths or method.model_params or method.grid):
            from lwrdg_cli.methods.factory import build_estimator  # late: it loads scikit-learn

            try:
                build_estimator(method, seed=1, n_jobs=1)
            except UserError as error:
                raise UserError(f"method {named_method.name!r}: {error}") from error
