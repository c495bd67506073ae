"""A run directory's scores, folds and manifest: all that a report, or another run's `reuse`, needs."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.config_schema import parse_evaluations
from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.experiment.definition import (
    FoldKey,
    TableLayout,
    get_library_versions,
    remove_library_versions,
)
from lwrdg_cli.experiment.result_store import FoldResult
from lwrdg_cli.experiment.yaml_loader import ConfigFile
from lwrdg_cli.file_io import OutputDirectory, format_csv, unescape_csv_formula

FORMAT = 1
SCORES = "scores.csv"
FOLDS = "folds.csv"
CURVES = "curves.csv"
TIMES = "times.csv"
LEARNING = "learning.csv"
MANIFEST = "manifest.json"
ERROR_LOG = "errors.log"
PREDICTIONS = "predictions"

SCORE_COLUMNS = {
    "dataset": "str",
    "method": "str",
    "arrmse": "float64",
    "pooled_arrmse": "float64",
    "scoring": "str",
    "seconds": "float64",
    "error": "str",
}
FOLD_COLUMNS = {
    "dataset": "str",
    "method": "str",
    "fold": "int64",
    "k": "Int64",
    "arrmse": "float64",
    "key": "str",
    "seconds": "float64",
    "task": "str",
    "test_rows": "int64",
    "squared_errors": "str",
    "baseline_errors": "str",
    "absolute_errors": "str",
    "chosen": "str",
    "test_counts": "str",
}
CURVE_COLUMNS = {
    "dataset": "str",
    "method": "str",
    "k": "int64",
    "arrmse": "float64",
    "pooled_arrmse": "float64",
}
TIME_COLUMNS = {"dataset": "str", "method": "str", "fit_seconds": "float64", "predict_seconds": "float64"}
LEARNING_COLUMNS = {
    "dataset": "str",
    "method": "str",
    "train_fraction": "float64",
    "train_rows": "int64",
    **dict.fromkeys(["arrmse", "pooled", "rmse", "mae", "r2"], "float64"),
    "error": "str",
}
_COLUMNS_BY_FILE = {
    FOLDS: FOLD_COLUMNS,
    CURVES: CURVE_COLUMNS,
    TIMES: TIME_COLUMNS,
    LEARNING: LEARNING_COLUMNS,
    SCORES: SCORE_COLUMNS,
}
_ERROR_SUM_COLUMNS = ("squared_errors", "baseline_errors", "absolute_errors")
# The oldest run directories lack the first two. The last is written only if a target has missing values.
_OPTIONAL_COLUMNS = ("absolute_errors", "chosen", "test_counts")


class Manifest(BaseModel):
    """A run's config, data, settings, software, hardware and cost. The field names are stored."""

    model_config = ConfigDict(ser_json_inf_nan="constants")  # the default would turn such a parameter to null

    format: int = FORMAT
    name: str
    config: dict[str, Any] = {}  # as written, by file name
    datasets: dict[str, dict[str, Any]] = {}
    methods: dict[str, dict[str, Any]] = {}
    curves: dict[str, str] = {}  # for each name in curves.csv, a method that has its settings
    evaluation: dict[str, Any] = {}  # of the first dataset
    comparable: dict[str, list[str]] = {}  # the datasets and methods that are identical to the paper's
    tables: list[TableLayout] = Field(min_length=1)
    versions: dict[str, str] = {}
    # By DATA/FOLDS/METHOD, the library versions that computed a result, if not those in `methods`.
    reused_versions: dict[str, dict[str, str]] = {}
    hardware: dict[str, Any] = {}
    core_hours: dict[str, float] = {}
    predictions: dict[str, str] = {}  # by file name, the DATA/FOLDS/METHOD of its result
    timed: bool = False
    has_learning_curves: bool = False


@dataclass(frozen=True)
class Run:
    """The content of a run directory. Each table's field is named after its file.

    A missing number is NaN (a missing `k` is NA), missing text is empty, and a missing file is None.
    """

    scores: pd.DataFrame
    folds: pd.DataFrame | None  # optional in a directory that has curves
    manifest: Manifest
    curves: pd.DataFrame | None = None
    times: pd.DataFrame | None = None
    learning: pd.DataFrame | None = None

    def merge_datasets(self, other: Run) -> Run:
        """Return this run with the datasets of `other`, a run of the same config, which take priority."""
        if difference := _find_config_difference(self, other):
            raise UserError(f"--add: the two runs differ in {difference}; give a run of the same config")
        manifest = self.manifest
        added = other.manifest
        tables: dict[str, Any] = {
            name: _merge_tables(getattr(self, name), getattr(other, name), added.datasets)
            for name in map(_get_field_name, _COLUMNS_BY_FILE)
        }
        if self.folds is None and tables["curves"] is not None:  # a partial folds.csv would look complete
            tables["folds"] = None
        elif tables["folds"] is None:  # every fold has failed
            tables["folds"] = pd.DataFrame(columns=list(FOLD_COLUMNS))
        run = Run(manifest=manifest, **tables)
        curve_names = [] if run.curves is None else run.curves["method"].unique()
        # A curve of several methods with a fixed k selects nothing on the test folds.
        optimistic_names = [
            name for name in curve_names if len(manifest.methods.get(name, {}).get("k", ())) > 1
        ]
        comparable = {*manifest.comparable["datasets"]} - {*added.datasets} | {*added.comparable["datasets"]}
        result_keys = set() if run.folds is None else {FoldKey(key).result_key for key in run.folds["key"]}
        datasets = dict(sorted((manifest.datasets | added.datasets).items()))
        update = {
            "datasets": datasets,
            "evaluation": (added if min(datasets) in added.datasets else manifest).evaluation,
            "core_hours": dict(sorted((manifest.core_hours | added.core_hours).items())),
            "comparable": manifest.comparable | {"datasets": sorted(comparable)},
            "curves": manifest.curves | added.curves if run.curves is not None else {},
            "timed": run.times is not None,
            "has_learning_curves": run.learning is not None,
            "tables": [table.mark_optimistic(optimistic_names) for table in manifest.tables],
            "reused_versions": _merge_reused_versions(run, added),
            "predictions": {
                name: keys
                for name, keys in manifest.predictions.items()
                if result_keys.issuperset(keys.split())
            },
        }
        return replace(run, manifest=manifest.model_copy(update=update))


def _find_config_difference(first: Run, second: Run) -> str | None:
    """Describe a difference that makes two runs' scores incomparable. A library's version is none."""
    manifests = (first.manifest, second.manifest)
    if first.manifest.name != second.manifest.name:
        return f"their config's name ({first.manifest.name!r} and {second.manifest.name!r})"
    # A method with external predictions has scores but no settings, and a skipped one the reverse.
    names = [[*run.manifest.methods, *run.scores["method"].unique()] for run in (first, second)]
    for name in dict.fromkeys(names[0] + names[1]):
        settings = [remove_library_versions(manifest.methods.get(name, {})) for manifest in manifests]
        is_in_both = name in names[0] and name in names[1]
        if not is_in_both or json.dumps(settings[0], sort_keys=True) != json.dumps(
            settings[1], sort_keys=True
        ):
            return f"the method {name!r}"
    sections = [_get_evaluation_section(manifest) for manifest in manifests]
    file = ConfigFile(Path(MANIFEST), {})
    first_evaluations, second_evaluations = (
        {evaluation.resolve_defaults() for evaluation in parse_evaluations(file, section)}
        for section in sections
    )
    if first_evaluations != second_evaluations:
        return f"`evaluation` ({json.dumps(sections[0])} and {json.dumps(sections[1])})"
    for name in sorted(first.manifest.datasets.keys() & second.manifest.datasets.keys()):
        folds = ["{protocol}, seed {seed}".format_map(manifest.datasets[name]) for manifest in manifests]
        if folds[0] != folds[1]:
            return f"the `evaluation` of {name} ({folds[0]}; and {folds[1]})"
    return None


def _get_evaluation_section(manifest: Manifest) -> dict[str, Any]:
    """Return the config's `evaluation`. The manifest's field of that name depends on the first dataset."""
    sections = [content.get("evaluation") for content in manifest.config.values()]  # extended configs first
    return next((section for section in reversed(sections) if section is not None), {})


def _merge_tables(
    table: pd.DataFrame | None, added_table: pd.DataFrame | None, added_names: Collection[str]
) -> pd.DataFrame | None:
    """Replace the rows of the datasets `added_names` with `added_table`. Return None if no row is left."""
    kept_table = None if table is None else table[~table["dataset"].isin(added_names)]
    parts = [part for part in (kept_table, added_table) if part is not None and not part.empty]
    return pd.concat(parts, ignore_index=True).sort_values("dataset", kind="stable") if parts else None


def _merge_reused_versions(run: Run, added: Manifest) -> dict[str, dict[str, str]]:
    """Return `reused_versions` for `run`, which has the merged tables and the original manifest."""
    if run.folds is None:
        return run.manifest.reused_versions | added.reused_versions
    reused_versions = {}
    for dataset_name, method_name, key in zip(
        run.folds["dataset"], run.folds["method"], run.folds["key"], strict=True
    ):
        origin = added if dataset_name in added.datasets else run.manifest
        result_key = FoldKey(key).result_key
        versions = origin.reused_versions.get(
            result_key, get_library_versions(origin.methods.get(method_name, {}))
        )
        if versions != get_library_versions(run.manifest.methods.get(method_name, {})):
            reused_versions[result_key] = versions
    return dict(sorted(reused_versions.items()))


def merge_run_directories(directory: Path, added_directory: Path) -> None:
    """Add the datasets of the run in `added_directory` to the run in `directory`."""
    run = read_run(directory)
    merged = run.merge_datasets(read_run(added_directory))
    stale_names = run.manifest.predictions.keys() - merged.manifest.predictions.keys()
    write_run(merged, directory, [f"{PREDICTIONS}/{name}" for name in stale_names])


def write_run(run: Run, directory: Path, stale_names: Iterable[str] = ()) -> None:
    """Write the manifest and tables of `run`. Remove `stale_names`, and an earlier run's other tables."""
    # The manifest is written first, because it identifies the directory as a run directory.
    manifest = json.dumps(run.manifest.model_dump(mode="json"), indent=2, ensure_ascii=False)
    contents = {MANIFEST: manifest + "\n"}
    for name in _COLUMNS_BY_FILE:
        if (table := getattr(run, _get_field_name(name))) is not None:
            is_unused = name == FOLDS and not table["test_counts"].any()
            contents[name] = format_csv(table.drop(columns="test_counts") if is_unused else table)
    output_directory = OutputDirectory(directory)
    if is_run_directory(directory):  # an older release wrote no list of generated files
        fields = read_manifest_fields(directory)
        prediction_names = [
            f"{PREDICTIONS}/{path.name}"
            for path in (directory / PREDICTIONS).glob("*.csv")
            if path.name in fields.get("predictions", {})
        ]
        output_directory.register_files([*_list_table_files(fields), ERROR_LOG, *prediction_names])
    output_directory.remove_files([*stale_names, *(_COLUMNS_BY_FILE.keys() - contents.keys())])
    output_directory.write_files(contents)


def read_run(directory: Path | str) -> Run:
    """Read a run directory of this release or an older one."""
    directory = Path(directory)
    fields = read_manifest_fields(directory) if (directory / MANIFEST).is_file() else {}
    names = _list_table_files(fields)
    if CURVES in names and not (directory / FOLDS).is_file():
        names.remove(FOLDS)
    for name in (*names, MANIFEST):
        if not (directory / name).is_file():
            raise UserError(f"{directory} has no {name}: name a directory that `lwrdg run` wrote")
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{directory / MANIFEST} is corrupt at {key}: run its config again") from error
    tables: dict[str, Any] = {_get_field_name(name): _read_table(directory / name) for name in names}
    return Run(manifest=manifest, **{"folds": None} | tables)


def _get_field_name(file_name: str) -> str:
    return file_name.removesuffix(".csv")


def _list_table_files(manifest_fields: dict[str, Any]) -> list[str]:
    """Return the tables that the manifest declares. An undeclared one, such as times.csv, is the user's."""
    declaring_fields = {CURVES: "curves", TIMES: "timed", LEARNING: "has_learning_curves"}
    return [SCORES, FOLDS, *(name for name, field in declaring_fields.items() if manifest_fields.get(field))]


def read_manifest_fields(directory: Path) -> dict[str, Any]:
    """Return the fields of the manifest in `directory`, upgraded but not validated."""
    path = directory / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] <= FORMAT:
            upgrade_manifest(fields)
            return fields
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is corrupt, or is not from `lwrdg run`: run its config again") from error
    raise UserError(f"{path} has format {fields['format']}, from a newer lwrdg: upgrade to read it")


def upgrade_manifest(fields: dict[str, Any]) -> None:
    """Add to `fields` what the manifests of older releases lack, and remove an outdated note."""
    evaluation = fields.get("evaluation", {})
    for name, description in fields.get("datasets", {}).items():
        if "protocol" not in description:  # one evaluation applied to all datasets
            keys = {key: evaluation[key] for key in evaluation.keys() & {"folds", "holdout", "shuffle"}}
            description["protocol"] = Evaluation(**keys).make_folds(description["rows"]).protocol
        if "base_name" not in description:  # only the name held the seed
            match = re.fullmatch(r"(.*) \(seed (\d+)\)", name)
            description["base_name"] = match[1] if match else name
            description["seed"] = int(match[2]) if match else evaluation.get("seed")
    outdated_note = "The seeds of one dataset are not independent evidence, so the p-values are too small."
    for table in fields.get("tables", []):  # the tests count datasets, not seeds
        table["note"] = table.get("note", "").replace(outdated_note, "").strip()


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` has a readable manifest of a run."""
    try:
        return "core_hours" in read_manifest_fields(directory)
    except UserError, OSError:
        return False


def check_output_directory(
    directory: Path, input_paths: Iterable[Path], report_files: Iterable[str] = ()
) -> None:
    """Raise UserError if a run that also writes `report_files` would fail, or overwrite a user's file."""
    names = [SCORES, FOLDS, MANIFEST, ERROR_LOG, PREDICTIONS, *report_files]
    OutputDirectory(directory).check_conflicts(names, input_paths, allow_unlisted=is_run_directory(directory))


def _read_table(path: Path) -> pd.DataFrame:
    columns = _COLUMNS_BY_FILE[path.name]
    # Explicit converters: a dataset may be named NA or 007, and a score must keep its last digit.
    converters = {
        name: unescape_csv_formula if dtype == "str" else _parse_number for name, dtype in columns.items()
    }
    try:
        table = pd.read_csv(path, converters=converters, na_filter=False)
        table = table.assign(
            **{name: "" for name in _OPTIONAL_COLUMNS if name in columns and name not in table}
        )
        if missing_columns := [name for name in columns if name not in table]:
            raise ValueError(f"no column {missing_columns[0]!r}")
        return table.astype(columns)
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is corrupt ({str(error).strip()}): run its config again") from error


def _parse_number(text: str) -> float:
    return float(text or "nan")


def serialise_fold_result(result: FoldResult) -> dict[str, Any]:
    """Return the columns of folds.csv that hold `result`."""
    chosen = result.details.get("chosen")
    return {
        **{name: getattr(result, name) for name in ("key", "k", "test_rows", "task", "seconds")},
        **{name: " ".join(map(repr, getattr(result, name))) for name in _ERROR_SUM_COLUMNS},
        "chosen": json.dumps(chosen, ensure_ascii=False) if chosen else "",
        "test_counts": " ".join(map(str, result.test_counts)),
    }


def _parse_fold_result(row: dict[Any, Any]) -> FoldResult:
    sums: dict[str, Any] = {name: list(map(float, row[name].split())) for name in _ERROR_SUM_COLUMNS}
    sums["test_counts"] = list(map(int, row["test_counts"].split()))
    target_count = len(sums["squared_errors"])
    if (
        not target_count
        or len(sums["baseline_errors"]) != target_count
        or any(len(sums[name]) not in (0, target_count) for name in ("absolute_errors", "test_counts"))
    ):
        raise ValueError("the error sums are truncated")
    return FoldResult(
        k=None if pd.isna(row["k"]) else int(row["k"]),
        details={"chosen": json.loads(row["chosen"])} if row["chosen"] else {},
        **{name: row[name] for name in ("key", "test_rows", "task", "seconds")} | sums,
    )


def iter_fold_results(run: Run, directory: Path) -> Iterator[tuple[tuple[str, str], FoldResult]]:
    """Yield each row of folds.csv as (dataset name, method name) and its result."""
    if run.folds is None:
        raise UserError(f"{directory} has no {FOLDS}, which this command needs: run its config again")
    for line_number, row in enumerate(run.folds.to_dict("records"), start=2):
        try:
            yield (row["dataset"], row["method"]), _parse_fold_result(row)
        except ValueError as error:
            raise UserError(
                f"{directory / FOLDS}, line {line_number} is corrupt: run its config again"
            ) from error


class ReusedRun:
    """A run directory named by `reuse`, as a `ResultSource`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._results: dict[str, FoldResult] = {}
        self._settings: dict[str, dict[str, Any]] = {}
        run = read_run(directory)
        for (_, method_name), result in iter_fold_results(run, directory):
            self._results[result.key] = result
            result_key = FoldKey(result.key).result_key
            if result_key not in self._settings and method_name in run.manifest.methods:
                self._settings[result_key] = _restore_settings(run.manifest, method_name, result)

    def read_result(self, key: str) -> FoldResult | None:
        """Return the result with exactly this key, or None."""
        return self._results.get(key)

    def index_settings(self) -> dict[str, dict[str, Any]]:
        """Return the method's settings for each DATA/FOLDS/METHOD that has a result."""
        return self._settings


def _restore_settings(manifest: Manifest, method_name: str, result: FoldResult) -> dict[str, Any]:
    """Return the settings behind the key of `result`, which folds.csv does not hold."""
    settings = dict(manifest.methods[method_name])
    if settings.pop("best_k_on_test", False):
        settings["k"] = [result.k]
        settings.pop("tuning", None)
    if versions := manifest.reused_versions.get(FoldKey(result.key).result_key):
        settings["code"] = settings.get("code", {}) | versions
    return settings
