"""`lwrdg compare`: join files of scores into one `Comparison`, and write its report."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal

import pandas as pd

from lwrdg_cli.datasets.metadata import make_name_key, normalise_text
from lwrdg_cli.errors import UserError, format_count, suggest_name
from lwrdg_cli.experiment.config_schema import read_config
from lwrdg_cli.experiment.definition import TableLayout
from lwrdg_cli.experiment.run_directory import SCORES, is_run_directory, read_manifest_fields
from lwrdg_cli.methods.registry import PAPER_METHODS
from lwrdg_cli.report import score_reader
from lwrdg_cli.report.comparison import Comparison, ScoreTable, resolve_rope, strip_seed
from lwrdg_cli.report.files import check_output_directory, write_report_files
from lwrdg_cli.report.render import Page
from lwrdg_cli.report.score_reader import ScoreFile, ScoreOptions
from lwrdg_cli.report.sections import build_comparison_section
from lwrdg_cli.report.tables import build_display_tables
from lwrdg_cli.resources import CONFIG_DIRECTORY

_TABLE_NAME = "table"
_DEFAULT_OPTIONS = ScoreOptions()
_SCORE_KEY = ["dataset", "method"]
_REPLICATE_KEY = [*_SCORE_KEY, "seed", "fold"]

_log = logging.getLogger(__name__)


def compare_scores(
    sources: Sequence[Path | pd.DataFrame],
    options: ScoreOptions = _DEFAULT_OPTIONS,
    pairs: Sequence[tuple[str, str]] = (),
    *,
    higher_is_better: bool | None = None,
    mix_protocols: bool = False,
    posthoc: Literal["wilcoxon", "nemenyi", "bayesian"] | None = None,
    rope: float | None = None,
) -> Comparison:
    """Join the scores in `sources`, which are tables or run directories, into one comparison.

    If `higher_is_better` is None, lower is better, unless the scores suggest otherwise, which is an error.
    """
    rope = resolve_rope(posthoc, rope)
    files = [
        ScoreFile(source / SCORES if isinstance(source, Path) and source.is_dir() else source, options)
        for source in sources
    ]
    _apply_file_names(files)
    available = list(dict.fromkeys(method for file in files for method in file.cells["method"] if method))
    methods = (
        list(dict.fromkeys(_find_method("--methods", name, available) for name in options.methods))
        or available
    )
    pairs = [
        (_find_method("--pair", first, methods), _find_method("--pair", second, methods))
        for first, second in pairs
    ]
    if repeated := [first for first, second in pairs if first == second]:
        raise UserError(f"--pair has {repeated[0]!r} twice: name two different methods")
    file_scores = {file: file.read_scores(methods) for file in files}
    if not mix_protocols:
        _check_protocols(file_scores)
    if all(scores["score"].isna().all() for scores in file_scores.values()):
        raise UserError(f"{files[0].path} holds no scores: fill in its cells")
    for file, scores in file_scores.items():
        _check_direction(file, scores["score"].dropna(), higher_is_better)
    means, deviations = _pivot_scores(_join_scores(list(file_scores.values())), methods)
    for file, scores in file_scores.items():
        _log_notes(file, scores)

    if len(methods) == 2 and pairs:
        groups = [list(pairs[0])]  # otherwise the pair would also be tested in the opposite order
    else:
        groups = [methods] if options.methods or pairs else _find_paper_groups(methods)
    names = (source.name or str(source) if isinstance(source, Path) else "Scores" for source in sources)
    layout = TableLayout(
        name=_TABLE_NAME,
        title=", ".join(dict.fromkeys(names)),
        groups=groups,
        pairs=pairs,
        posthoc="nemenyi" if posthoc == "nemenyi" else "wilcoxon",
    )
    return Comparison(
        layout, ScoreTable(means, "Scores", bool(higher_is_better), deviations=deviations), rope
    )


def write_comparison(comparison: Comparison, output_directory: Path, input_paths: Sequence[Path]) -> None:
    """Write the tables, plots and page, unless that would overwrite an input or a user's file."""
    check_output_directory(output_directory, [comparison.layout], input_paths, "compare")
    tables = build_display_tables(comparison)
    dataset_count, method_count = comparison.scores.table.shape
    summary = f"{format_count(dataset_count, 'dataset')} by {format_count(method_count, 'method')}."
    section = build_comparison_section(comparison, tables, _TABLE_NAME)
    page = Page("Comparison of methods", [summary], [section], command="compare")
    write_report_files(output_directory, {_TABLE_NAME: tables}, page)


def _apply_file_names(files: list[ScoreFile]) -> None:
    """Label the scores by their file if there is one file per method, or per dataset. Modifies `cells`.

    The headers of such a file cannot name methods or datasets: they number resamples, or there is only one,
    which is a metric's name or is the same in another file with the same rows.
    """
    wide_files = [file for file in files if file.header_role and len(files) > 1]
    headers = {file: list(file.cells[file.header_role].unique()) for file in wide_files}
    keys = {file: set(zip(file.cells["dataset"], file.cells["method"], strict=True)) for file in wide_files}
    key_counts = Counter(key for file in wide_files for key in keys[file])
    unlabelled_files = [
        file
        for file in wide_files
        if _are_replicate_headers(headers[file])
        or (
            len(headers[file]) == 1
            and (
                headers[file][0].casefold() == file.metric_name.casefold()
                or any(key_counts[key] > 1 for key in keys[file])
            )
        )
    ]
    for file, label in zip(
        unlabelled_files, _make_file_labels([file.path for file in unlabelled_files]), strict=True
    ):
        if len(headers[file]) > 1:
            file.cells["fold"] += file.cells["column"]
        file.cells[file.header_role] = label
        file.notes.append(f"read as the scores of the {file.header_role} {label!r}")


def _are_replicate_headers(headers: Sequence[str]) -> bool:
    """Return whether `headers` number resamples, as do `0, 1, 2` and `fold_1, fold_2, fold_3`."""
    prefixes = f"{score_reader.HEADERS['fold']}|{score_reader.HEADERS['seed']}|"
    matches = [re.match(r"(\D*)(\d+)", header) for header in headers]
    numbers = [int(match[2]) for match in matches if match and score_reader.is_header(match[1], prefixes)]
    return len(numbers) == len(headers) and score_reader.is_counter(numbers)


def _make_file_labels(paths: list[Path]) -> list[str]:
    """Strip the leading and trailing words that all `paths` share: `ridge` for `ridge_rmse.csv`."""
    tokens = [re.split(r"([\W_]+)", path.absolute().with_suffix("").as_posix()) for path in paths]
    prefix_length = _count_common_tokens(tokens)
    suffix_length = _count_common_tokens([path_tokens[::-1] for path_tokens in tokens])
    labels = [
        "".join(path_tokens[prefix_length : len(path_tokens) - suffix_length]) for path_tokens in tokens
    ]
    if all(label and not label.isdigit() for label in labels):
        return labels
    stems = [path.stem for path in paths]
    return stems if len(set(stems)) == len(stems) else list(map(str, paths))


def _count_common_tokens(token_lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*token_lists, strict=False))))


def _find_method(option: str, name: str, methods: list[str]) -> str:
    """Return the method called `name`, ignoring the letter case unless there is an exact match."""
    if normalise_text(name) in methods:
        return normalise_text(name)
    matches = [method for method in methods if make_name_key(method) == make_name_key(name)]
    if len(matches) != 1:
        raise UserError(
            f"{option}: {name!r} is not among the methods compared; {suggest_name(name, methods)}"
        )
    return matches[0]


def _check_protocols(file_scores: dict[ScoreFile, pd.DataFrame]) -> None:
    """Reject runs that scored one dataset under different protocols. Datasets may differ, as in the paper."""
    first_seen: dict[str, tuple[str, Path]] = {}
    for file, scores in file_scores.items():
        directory = file.path.parent
        if file.path.name != SCORES or not is_run_directory(directory):
            continue
        protocols = {
            strip_seed(name): entry["protocol"]
            for name, entry in read_manifest_fields(directory)["datasets"].items()
        }
        for dataset in filter(protocols.__contains__, scores["dataset"].unique()):
            protocol, first_directory = first_seen.setdefault(
                make_name_key(dataset), (protocols[dataset], directory)
            )
            if protocol != protocols[dataset]:
                raise UserError(
                    f"{dataset} was scored on {protocol} in {first_directory}, but on "
                    f"{protocols[dataset]} in {directory}; use one protocol, or add --mix-protocols"
                )


def _check_direction(file: ScoreFile, scores: pd.Series, higher_is_better: bool | None) -> None:
    """Raise UserError if the scores' sign or name contradicts the direction. Neither sets the direction."""
    remedy = (
        "but scores are ranked lowest first; add --higher-is-better, or --lower-is-better if that is right"
    )
    name = file.metric_name if _is_higher_better(file.metric_name) is not None else file.path.stem
    if higher_is_better is None and scores.max() <= 0 and scores.min() < 0:
        raise UserError(
            f"{file.location}: no score is positive (the first is {scores.iloc[0]:g}), as with "
            f"scikit-learn's negated errors, {remedy}"
        )
    if higher_is_better is None and _is_higher_better(name):
        raise UserError(f"{file.location}: {name!r} is better when higher, {remedy}")
    if higher_is_better and _is_higher_better(file.metric_name) is False and scores.max() > 0:
        raise UserError(
            f"{file.location}: {file.metric_name!r} is better when lower; "
            "omit --higher-is-better, or rename it"
        )


def _is_higher_better(name: str) -> bool | None:
    """Return the direction that a metric's name implies, or None if it implies none."""
    if score_reader.has_word(name, "neg|test score$"):  # scikit-learn's scores are all higher-is-better
        return True
    if score_reader.has_word(name, score_reader.LOWER_IS_BETTER):
        return False
    return score_reader.has_word(name, score_reader.HIGHER_IS_BETTER) or None


def _log_notes(file: ScoreFile, scores: pd.DataFrame) -> None:
    notes = list(file.notes)
    counts = scores[(scores["seed"] != "") | (scores["fold"] != "")].groupby(_SCORE_KEY).size()
    if counts.max() > 1:
        count_range = " to ".join(map(str, sorted({counts.min(), counts.max()})))
        notes.append(f"each score is the mean of {count_range} seeds or folds, and the tests count datasets")
    if notes:
        _log.info("%s: %s", file.path, "; ".join(notes))


def _join_scores(file_scores: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the files' scores, with one row per replicate. Raise UserError if two of them conflict."""
    spellings: dict[str, str] = {}  # a dataset keeps the letter case of the first file that has it
    renamed = []
    for scores in file_scores:
        renamed.append(
            scores.assign(dataset=[spellings.get(make_name_key(name), name) for name in scores["dataset"]])
        )
        spellings = {make_name_key(name): name for name in scores["dataset"].unique()} | spellings
    scores = pd.concat(renamed, ignore_index=True)
    # A score without a seed or fold stands for all of them. It is dropped if missing, else it must match.
    is_numbered = (scores["seed"] != "") | (scores["fold"] != "")
    score_keys = [scores["dataset"], scores["method"]]
    has_overall_score = (~is_numbered & scores["score"].notna()).groupby(score_keys).transform("any")
    scores.loc[has_overall_score, ["seed", "fold"]] = ""
    scores = scores[is_numbered | has_overall_score | ~is_numbered.groupby(score_keys).transform("any")]
    present = scores.dropna(subset="score")
    first = present.groupby(_REPLICATE_KEY)[["score", "location"]].transform("first")
    if row := next(present[present["score"] != first["score"]].itertuples(), None):
        raise UserError(
            f"{row.location}: {row.method} on {row.dataset} is {row.score}, but "
            f"{first.at[row.Index, 'score']} in {first.at[row.Index, 'location']}; "
            "keep one, add a column named fold or seed, "
            "or say what distinguishes them with --dataset-column, --method-column or --score"
        )
    return scores.groupby(_REPLICATE_KEY, sort=False, as_index=False)["score"].first()


def _pivot_scores(scores: pd.DataFrame, methods: list[str]) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Return the mean scores [dataset, method] and, if there are seeds, the standard deviations over them.

    One missing replicate makes the mean missing: the mean of the others would favour a method that failed.
    """
    seed_means = scores.groupby([*_SCORE_KEY, "seed"], sort=False, as_index=False)["score"].mean(skipna=False)
    is_complete = (
        seed_means["score"].notna().groupby([seed_means["dataset"], seed_means["method"]]).transform("all")
    )
    means, deviations = (
        seed_means[is_complete]
        .pivot_table("score", "dataset", "method", function)
        .reindex(index=list(scores["dataset"].unique()), columns=methods)
        .rename_axis(index=None, columns=None)
        for function in ("mean", "std")
    )
    if scores.duplicated(_SCORE_KEY).any():
        means = means.map(lambda mean: float(f"{mean:.14g}"))  # so that equal means of different folds tie
    return means, deviations if deviations.notna().any(axis=None) else None


def _find_paper_groups(methods: list[str]) -> list[list[str]]:
    """Return the groups of the paper's table that has exactly these `methods`, or else a single group."""
    if set(methods) <= set(PAPER_METHODS):
        for layout in read_config(CONFIG_DIRECTORY / "paper.yaml").tables.values():
            if {method for group in layout.groups for method in group} == set(methods):
                return layout.groups
    return [methods]
