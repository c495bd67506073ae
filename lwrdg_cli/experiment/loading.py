"""Loading of an experiment from a config: read its datasets, make their folds and lay out its tables."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lwrdg_cli.datasets import ColumnOptions, Dataset, read_dataset
from lwrdg_cli.errors import UserError, suggest_name
from lwrdg_cli.experiment.config_schema import (
    MAX_PLANNED_FOLDS,
    Config,
    DatasetEntry,
    check_count,
    find_config,
    read_config,
)
from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.experiment.definition import Experiment, LazyDataset, NamedMethod, SplitDataset, TableLayout
from lwrdg_cli.experiment.external_predictions import get_prediction_paths, score_external_predictions
from lwrdg_cli.experiment.run_directory import FOLDS

_log = logging.getLogger(__name__)


def load_experiment(
    config: str | Path | Mapping[str, Any], dataset_names: Sequence[str] = (), data_dir: Path | None = None
) -> Experiment:
    """Load the experiment of a config's path, a shipped config's name, or a mapping with a config's content.

    If `dataset_names` is not empty, only those datasets are loaded.
    """
    if isinstance(config, Mapping):
        path = Path("config")
        parsed = read_config(path, content=config)
    else:
        path = find_config(str(config))
        parsed = read_config(path)
    for section, entries in (("datasets", parsed.datasets), ("methods", parsed.methods)):
        if not entries:
            raise UserError(f"{path} has no {section}: list some under `{section}:`")
    datasets = load_datasets(parsed, dataset_names, data_dir)
    if all(parsed.methods.keys() <= set(dataset.skipped_methods) for dataset in datasets):
        raise UserError(f"{path}: `skip_methods` leaves no method on any dataset: remove a name from it")
    methods = [method for method in parsed.methods.values() if isinstance(method, NamedMethod)]
    external_paths = {
        name: {
            dataset: file
            for dataset, file in zip(datasets, get_prediction_paths(entry, datasets), strict=True)
            if name not in dataset.skipped_methods
        }
        for name, entry in parsed.methods.items()
        if isinstance(entry, Path)
    }
    tables = list(parsed.tables.values()) or [make_single_table_layout(path.stem, list(parsed.methods))]
    optimistic_names = [method.name for method in methods if any(map(method.get_curve_k_values, datasets))]
    return Experiment(
        name=path.stem,
        datasets=datasets,
        methods=methods,
        tables=[table.mark_optimistic(optimistic_names) for table in tables],
        reuse=list(dict.fromkeys(parsed.reuse)),
        external_results={
            name: {dataset.name: score_external_predictions(file, dataset) for dataset, file in files.items()}
            for name, files in external_paths.items()
        },
        input_files=[file.path for file in parsed.files]
        + [directory / FOLDS for directory in parsed.reuse]
        + [entry.path for entry in parsed.datasets.values() if entry.path]
        + [file for files in external_paths.values() for file in files.values()],
        config={file.path.name: file.content for file in parsed.files},
    )


def load_datasets(config: Config, dataset_names: Sequence[str], data_dir: Path | None) -> list[SplitDataset]:
    """Return the config's datasets, or only those in `dataset_names`, with their folds for each seed."""
    for name in dataset_names:
        if name not in config.datasets:
            config_name = config.files[-1].path.name
            raise UserError(
                f"--datasets: {config_name} has no {name!r}; {suggest_name(name, config.datasets)}"
            )
    methods = [method for method in config.methods.values() if isinstance(method, NamedMethod)]
    defaults = config.evaluations or [Evaluation()]
    datasets = []
    fold_count = 0
    for name, entry in config.datasets.items():
        if dataset_names and name not in dataset_names:
            continue
        evaluations = list(dict.fromkeys(default.apply_overrides(entry.evaluation) for default in defaults))
        splits = _iter_splits(name, entry, evaluations, data_dir)
        first = next(splits)  # checked before the other seeds' folds take time and memory
        point_count = sum(len(method.get_curve_k_values(first)) or 1 for method in methods)
        fold_count += len(evaluations) * len(first.folds) * len(first.train_fractions) * max(point_count, 1)
        factors = "`folds` x `seed` x `train_fractions` x `methods` x `curve`"
        noun = f"planned folds ({factors}, in the datasets up to {name})"
        with config.files[-1].locate_errors(("evaluation",)):
            check_count(fold_count, noun, MAX_PLANNED_FOLDS)
        datasets += [first, *splits]
    return datasets


def split_user_dataset(
    name: str, dataset: Dataset, evaluation: Evaluation, options: ColumnOptions | None
) -> SplitDataset:
    """Make the folds of a dataset that was read from a user's file with `options`."""
    try:
        folds = evaluation.make_folds(dataset, options)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    splitter = folds.splitter
    if folds.choice.reason:
        _log.info("%s: %s", name, folds.choice.reason)
    if folds.requested_count > splitter.block_count:
        message = "%s has %d %ss, too few for %d folds: leaving one out"
        _log.info(message, name, splitter.block_count, splitter.block_noun, folds.requested_count)
    return SplitDataset(name, LazyDataset.from_user_dataset(folds.drop_group_column(dataset)), folds)


def make_single_table_layout(title: str, method_names: list[str]) -> TableLayout:
    """Return the default table, which compares all methods."""
    return TableLayout(name="table", title=title, groups=[method_names])


def _iter_splits(
    name: str, entry: DatasetEntry, evaluations: Sequence[Evaluation], data_dir: Path | None
) -> Iterator[SplitDataset]:
    """Yield the dataset with the folds of each of `evaluations`, which differ in their seed."""
    source = (
        read_dataset(entry.path, entry.column_options)
        if entry.path
        else LazyDataset.from_catalogue(name, data_dir)
    )
    for index, evaluation in enumerate(evaluations):
        if isinstance(source, LazyDataset):
            split = SplitDataset(name, source, evaluation.make_folds(source.rows))
        else:
            split = split_user_dataset(name, source, evaluation, entry.column_options)
            if index == 0:
                _log.info("%s: %s", name, split.folds.description)
        if len(evaluations) > 1:
            split = replace(split, name=f"{name} (seed {evaluation.seed})", base_name=name)
        yield replace(split, curve=entry.curve, skipped_methods=tuple(entry.skip_methods))
