"""Validation of a config's keys, and merging with the configs that it extends."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, create_model

from lwrdg_cli.datasets import ColumnOptions
from lwrdg_cli.datasets.catalogue import CATALOGUE
from lwrdg_cli.datasets.options import DateOrder
from lwrdg_cli.errors import UserError, suggest_name
from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.experiment.definition import NamedMethod, TableLayout
from lwrdg_cli.experiment.yaml_loader import ConfigFile, Location
from lwrdg_cli.file_io import expand_path
from lwrdg_cli.methods.spec import NAMED_METHODS, Method
from lwrdg_cli.models.parameters import validate_parameter
from lwrdg_cli.resources import CONFIG_DIRECTORY, RESOURCE_ROOT

MAX_ENTRIES = 1_000  # of a section, also after `extends`; the seeds; a range's values; a sweep's combinations
MAX_CONFIG_FILES = 100
MAX_SCORE_ROWS = 20_000  # datasets times seeds
MAX_TOTAL_CANDIDATES = 20_000  # of all methods' grids, each of which is validated
MAX_PLANNED_FOLDS = 1_000_000

_RANGE = re.compile(r"(\d{1,18}) *\.\. *(\d{1,18})(?: +by +([1-9]\d{0,17}))?")
# These keys determine whether each other swept name is a key of the method or a parameter of its model.
_STRUCTURAL_KEYS = ("regressor", "base", "weighting")


def check_count(count: int, noun: str, limit: int) -> None:
    """Raise UserError if `count` exceeds `limit`. `noun` is in the plural."""
    if count > limit:
        raise UserError(f"{count:,} {noun} exceed the limit of {limit:,}: use fewer, or make several runs")


def _wrap_in_list(value: object) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _validate_targets(targets: object) -> int | list[str]:
    if type(targets) is int and targets > 0:
        return targets
    names = _wrap_in_list(targets)
    if any(isinstance(name, bool) for name in names):
        raise ValueError("YAML reads a word such as NO or on as false or true: put it in quotes")
    if not names or not isinstance(targets, str | list):
        raise ValueError(
            f"give the targets' names, or how many of the last columns they are, not {targets!r}"
        )
    return [str(name) for name in names]


def _expand_range(value: Any) -> Any:
    """Return the integers of `2..100` or `5..100 by 5`, and any other value unchanged."""
    if not (isinstance(value, str) and (match := _RANGE.fullmatch(value))):
        return value
    integers = range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))
    check_count(len(integers), f"values in {value}", MAX_ENTRIES)
    return list(integers)


def _check_sweep_size(sweep: Any) -> Any:
    combination_count = 1
    for key, values in sweep.items() if isinstance(sweep, dict) else ():
        if isinstance(values := _expand_range(values), list):
            combination_count *= len(values)
            check_count(combination_count, f"combinations up to the key {key!r}", MAX_ENTRIES)
    return sweep


def _validate_entries(value: object) -> list[Any]:
    entries = _wrap_in_list(value)
    check_count(len(entries), "entries", MAX_ENTRIES)
    return entries


def _validate_curve(value: object) -> tuple[int, ...]:
    return validate_parameter("k", _validate_entries(_expand_range(value)))


def _validate_name(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError(f"a name must be one line of text, not {name!r}")
    return name.strip()


type Entries = Annotated[list[Any], BeforeValidator(_validate_entries)]
type SweepValues = Annotated[list[Any], BeforeValidator(_expand_range), Field(min_length=1)]
type Strings = Annotated[list[str], BeforeValidator(_wrap_in_list)]
type Name = Annotated[str, AfterValidator(_validate_name)]


class _ConfigModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class _Sections(_ConfigModel):
    extends: Strings = []
    reuse: Annotated[list[str], BeforeValidator(_validate_entries)] = []
    datasets: Entries = []
    evaluation: dict[str, Any] | None = None
    methods: Entries = []
    tables: Entries = []


class DatasetEntry(_ConfigModel):
    """An entry of `datasets`. Without a path, `name` is that of a catalogued dataset."""

    name: Name | None = None
    path: Path | None = None
    targets: Annotated[int | list[str] | None, BeforeValidator(_validate_targets)] = None
    ignore: Strings = []
    nominal: Strings = []
    numeric: Strings = []
    missing: Strings = []
    time: str | None = None
    group: str | None = None
    date_order: DateOrder | None = None
    date_format: Strings = []
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    evaluation: Evaluation | None = None
    curve: Annotated[tuple[int, ...], BeforeValidator(_validate_curve)] = ()
    skip_methods: Strings = []

    @property
    def column_options(self) -> ColumnOptions:
        """The keys that determine how the file is read."""
        return ColumnOptions(**{option.name: getattr(self, option.name) for option in fields(ColumnOptions)})


class _ColumnKeys(_ConfigModel):
    """The keys of an entry of `methods` that describe its table columns, not its model."""

    name: Name
    best_k_on_test: bool = False
    sweep: Annotated[dict[str, SweepValues], BeforeValidator(_check_sweep_size)] = {}
    predictions: Path | None = None


# `Method` validates the values of these keys, once for each combination of a sweep.
_METHOD_FIELDS: dict[str, Any] = {key: (Any, None) for key in Method.model_fields if key != "module_dir"}
_MethodEntry = create_model("_MethodEntry", __base__=_ColumnKeys, **_METHOD_FIELDS)


@dataclass
class Config:
    """A validated config, merged with those that it extends."""

    datasets: dict[str, DatasetEntry] = field(default_factory=dict)
    evaluations: list[Evaluation] = field(default_factory=list)  # one for each seed; empty for the default
    methods: dict[str, NamedMethod | Path] = field(default_factory=dict)  # a path holds external predictions
    tables: dict[str, TableLayout] = field(default_factory=dict)
    reuse: list[Path] = field(default_factory=list)
    files: list[ConfigFile] = field(default_factory=list)
    candidate_count: int = 0  # of the grids in all these files; a method without a grid has one


def find_config(name: str, directory: Path = Path(), excluded_path: Path | None = None) -> Path:
    """Return the file `name` relative to `directory`, or else the shipped config of that name."""
    candidates = [
        directory / expand_path(name),
        CONFIG_DIRECTORY / name,
        CONFIG_DIRECTORY / f"{name}.yaml",
    ]
    for path in candidates:
        if path.is_file() and path.resolve() != excluded_path:
            return path
    suggestion = suggest_name(name, sorted(path.name for path in CONFIG_DIRECTORY.glob("*.yaml")))
    raise UserError(f"there is no file {candidates[0]} and no shipped config of that name; {suggestion}")


def read_config(
    path: Path, extended_by: tuple[Path, ...] = (), content: Mapping[str, Any] | None = None
) -> Config:
    """Read and validate the config at `path`, or `content`. `extended_by` are the configs that led to it."""
    file = ConfigFile(path, content)
    sections = file.validate_value(_Sections, file.content, ())
    config = Config()
    for index, name in enumerate(sections.extends):
        _merge_parent(config, file, ("extends", index), name, (*extended_by, path.resolve()))
    config.files.append(file)

    new_datasets: dict[str, DatasetEntry] = {}
    parsed_datasets = []
    for index, entry in enumerate(sections.datasets):
        name, dataset = _parse_dataset(file, ("datasets", index), entry)
        parsed_datasets.append(dataset)
        if new_datasets.setdefault(name, dataset) != dataset:
            hint = "" if dataset.path else ", with the `path` of the file that `lwrdg data fetch` downloads"
            raise file.make_error(
                ("datasets", index),
                f"the dataset {name!r} is listed twice, differently: give each entry its own `name`{hint}",
            )
        inherited = config.datasets.get(name)
        if inherited and not inherited.path and not dataset.path:  # a catalogued dataset takes further keys
            config.datasets[name] = inherited.model_copy(
                update={key: getattr(dataset, key) for key in dataset.model_fields_set}
            )
        else:
            _add_entry(config.datasets, name, dataset, file, ("datasets", index))
    method_names = []
    for index, entry in enumerate(sections.methods):
        for name, method in _iter_methods(file, ("methods", index), entry):
            _add_entry(config.methods, name, method, file, ("methods", index))
            method_names.append(name)
            grid = method.method.grid if isinstance(method, NamedMethod) else {}
            config.candidate_count += prod(map(len, grid.values()))
            with file.locate_errors(("methods", index)):
                check_count(config.candidate_count, "grid candidates in all", MAX_TOTAL_CANDIDATES)
    for index, dataset in enumerate(parsed_datasets):
        with file.locate_errors(("datasets", index, "skip_methods")):
            _check_methods_exist(dataset.skip_methods, config)
    config.tables = {name: _add_columns(table, method_names) for name, table in config.tables.items()}
    new_tables: dict[str, TableLayout] = {}
    for index, entry in enumerate(sections.tables):
        table = _parse_table(file, ("tables", index), entry, config)
        _add_entry(new_tables, table.name, table, file, ("tables", index))
    config.tables |= new_tables
    if sections.evaluation is not None:
        config.evaluations = parse_evaluations(file, sections.evaluation)
    with file.locate_errors(("evaluation", "seed")):
        row_count = len(config.datasets) * len(config.evaluations)
        check_count(row_count, "combinations of a dataset and a seed", MAX_SCORE_ROWS)
    config.reuse += [
        _find_run_directory(file, ("reuse", index), name) for index, name in enumerate(sections.reuse)
    ]
    return config


def _merge_parent(
    config: Config, file: ConfigFile, location: Location, name: str, extended_by: tuple[Path, ...]
) -> None:
    """Add the entries of the extended config `name` to `config`."""
    with file.locate_errors(location):
        check_count(len(extended_by) + len(config.files) + 1, "config files", MAX_CONFIG_FILES)
        # A user's table3.yaml may extend the shipped table3.yaml.
        path = find_config(name, file.path.parent, excluded_path=extended_by[-1])
    if path.resolve() in extended_by:
        raise file.make_error(location, f"{name} extends this config in turn: remove the cycle")
    parent = read_config(path, extended_by)
    for section in ("datasets", "methods", "tables"):
        for key, value in getattr(parent, section).items():
            _add_entry(getattr(config, section), key, value, file, location)
    parent_evaluations = parent.evaluations or [Evaluation()]
    previous, inherited = (
        [evaluation.resolve_defaults() for evaluation in evaluations]
        for evaluations in (config.evaluations, parent_evaluations)
    )
    if previous and previous != inherited and "evaluation" not in file.content:
        raise file.make_error(location, "the extended configs differ in `evaluation`: give one here")
    config.evaluations = parent_evaluations
    config.reuse += parent.reuse
    config.files += parent.files
    config.candidate_count += parent.candidate_count


def _add_entry(
    entries: dict[str, Any], name: str, value: object, file: ConfigFile, location: Location
) -> None:
    if entries.setdefault(name, value) != value:
        raise file.make_error(location, f"the name {name!r} is already defined differently: choose another")
    with file.locate_errors(location):
        check_count(len(entries), "entries", MAX_ENTRIES)


def _parse_dataset(file: ConfigFile, location: Location, entry: object) -> tuple[str, DatasetEntry]:
    dataset = file.validate_value(
        DatasetEntry, {"name": entry} if isinstance(entry, str) else entry, location
    )
    if dataset.path:
        path = file.path.parent / expand_path(dataset.path)
        if not path.is_file():
            raise file.make_error(
                (*location, "path"), f"there is no file {path}: a path is relative to the config's directory"
            )
        name = dataset.name or path.name.partition(".")[0] or path.name
        return name, dataset.model_copy(update={"path": path})
    if not dataset.name or dataset.column_options != DatasetEntry().column_options:
        raise file.make_error((*location, "path"), "this key is missing")
    if dataset.name not in CATALOGUE:
        raise file.make_error(
            location,
            f"unknown dataset {dataset.name!r} (give a file as {{path: ..., targets: ...}}); "
            f"{suggest_name(dataset.name, CATALOGUE)}",
        )
    return dataset.name, dataset


def _iter_methods(
    file: ConfigFile, location: Location, entry: object
) -> Iterator[tuple[str, NamedMethod | Path]]:
    """Yield the entry's name and method or, with `sweep`, those of each combination of values."""
    if isinstance(entry, str) and entry in NAMED_METHODS:
        yield entry, NamedMethod(entry, NAMED_METHODS[entry])
        return
    if not isinstance(entry, dict):
        raise file.make_error(
            location, f"unknown method {entry!r}; {suggest_name(str(entry), NAMED_METHODS)}"
        )
    column = file.validate_value(_MethodEntry, entry, location)
    if column.predictions:
        if len(entry) > 2:
            raise file.make_error((*location, "predictions"), "with this key, give only a `name`")
        yield column.name, file.path.parent / expand_path(column.predictions)
        return
    settings = {key: value for key, value in entry.items() if key in _METHOD_FIELDS}
    for key, value in settings.items():
        with file.locate_errors((*location, key)):
            settings[key] = _expand_range(value)
    settings["module_dir"] = file.path.parent.resolve()
    for values in product(*column.sweep.values()):
        swept = dict(zip(column.sweep, values, strict=True))
        structural = {key: value for key, value in swept.items() if key in _STRUCTURAL_KEYS}
        method = file.validate_value(Method, settings | structural, location)
        with file.locate_errors((*location, "sweep")):
            method = method.apply_values(
                {key: value for key, value in swept.items() if key not in structural}
            )
        if column.best_k_on_test and (method.weighting is None or len(method.k) < 2):
            raise file.make_error(
                (*location, "best_k_on_test"), "this needs a `weighting` and a list for `k`"
            )
        name = " ".join([column.name, *(f"{key}={value}" for key, value in swept.items())])
        yield name, NamedMethod(name, method, column.best_k_on_test)


def _parse_table(file: ConfigFile, location: Location, entry: object, config: Config) -> TableLayout:
    table = file.validate_value(TableLayout, entry, location)
    with file.locate_errors(location):
        for names in (*table.groups, *table.pairs, table.added, table.other_papers):
            _check_methods_exist(names, config)
    return table


def _check_methods_exist(names: Iterable[str], config: Config) -> None:
    for name in names:
        if name not in config.methods:
            raise UserError(f"{name!r} is not under `methods`; {suggest_name(name, config.methods)}")


def _add_columns(table: TableLayout, method_names: list[str]) -> TableLayout:
    grouped_names = {name for group in table.groups for name in group}
    added = dict.fromkeys([*table.added, *(name for name in method_names if name not in grouped_names)])
    return table.model_copy(update={"added": list(added)})


def parse_evaluations(file: ConfigFile, section: dict[str, Any]) -> list[Evaluation]:
    """Return the `evaluation` section of `file` with each of its seeds."""
    with file.locate_errors(("evaluation", "seed")):
        seeds = _validate_entries(_expand_range(section.get("seed")))
    entries = [{**section, "seed": seed} for seed in seeds] or [section]
    return list(dict.fromkeys(file.validate_value(Evaluation, entry, ("evaluation",)) for entry in entries))


def _find_run_directory(file: ConfigFile, location: Location, name: str) -> Path:
    candidates = [file.path.parent / expand_path(name), RESOURCE_ROOT / name]
    for directory in candidates:
        if directory.is_dir():
            return directory
    raise file.make_error(
        location, f"there is no directory {candidates[0]}: name a run directory, or results/paper"
    )
