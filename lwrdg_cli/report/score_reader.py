"""Reading a user's table of scores, in wide or long format, into one row per score.

A header such as `dataset`, `model` or `fold` declares a column's role, if the values fit that role. A row or
column is excluded only on evidence in its values. If two readings remain, the error names the option.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product, takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from lwrdg_cli.datasets import layout, metadata
from lwrdg_cli.datasets.metadata import make_name_key, require_column
from lwrdg_cli.datasets.number_parser import MISSING_MARKERS, parse_number, parse_numbers
from lwrdg_cli.datasets.options import ColumnOptions
from lwrdg_cli.datasets.readers import read_table
from lwrdg_cli.errors import UserError, format_list
from lwrdg_cli.file_io import unescape_csv_formula
from lwrdg_cli.report.comparison import split_seed
from lwrdg_cli.report.statistics import MIN_DATASET_COUNT

# The headers that declare each role, by descending priority.
HEADERS = {
    "dataset": "dataset|data|database|task|problem|benchmark|instance|corpus|function",
    "method": "method|model|algorithm|algo|learner|estimator|classifier|regressor|solver|approach|framework"
    "|system|pipeline|optimi[sz]er|technique",
    "seed": "seed|randomseed|randomstate",
    "fold": "fold|split|run|rep|repeat|repetition|replicate|trial|iter|iteration|resample",
    "metric": "metric|measure|stat|statistic",
}
# Metrics' names. They select the column of scores, and can only question the direction, never set it.
HIGHER_IS_BETTER = (
    "accuracy|accuracies|acc|auc|auroc|auprc|f1|r2|r²|rsquared|precision|recall|kappa|mcc|bleu|ndcg|iou|psnr"
    "|ssim|reward|correlation|explained|sensitivity|specificity"
)
LOWER_IS_BETTER = "errors?|err|loss|logloss|mse|a?r?rmse|nrmse|mae|s?mape|mase|mmce|brier|regret"
_METRIC = f"{HIGHER_IS_BETTER}|{LOWER_IS_BETTER}|neg|(score|value|result|performance|mean)$"
# A row or column with such a label is excluded on weaker evidence in its values, but never without any.
_DEVIATION = "std|sd|stdev|stddev|stderr|dev|deviation|se|sem|ci|ci95|var|±"
_SUMMARY = (
    f"mean|ave?g?|average|median|overall|total|sum|min|max|best|worst|ranks?|wins?|^[npw]|{_DEVIATION}"
    "|diff|difference|delta|gain|improvement|size|rows|samples|instances|features|classes|attributes"
)
# Emphasis of the best score, a deviation after the score, and a failed run.
_DECORATION = re.compile(
    r"(?i)\\(textbf|mathbf|underline|emph|textit|bf)|[{}$*]|(?<=\d)[\s}$*]*(±|\\pm|\+/?-|\().*"
    r"|^(fail(ed|ure)?|error|time ?out|oo[mt]|dnf|x|-+)$"
)
_MEAN_AFFIX = re.compile(r"(?i)[\W_]+(mean|avg)\W*$|^(mean|avg)[\W_]+")
_MAX_SCALE_RATIO = 3  # between the scores of two methods on one dataset, for them to count as on one scale
_MAX_FOOTER_LENGTH = 5


@dataclass(frozen=True)
class ScoreOptions:
    """The options of `compare` that override what `ScoreFile` infers."""

    methods: Sequence[str] = ()  # these are methods, whatever their values
    score: str | None = None
    dataset_columns: Sequence[str] = ()
    method_column: str | None = None
    read_options: ColumnOptions = field(default_factory=ColumnOptions)


class ScoreFile:
    """The layout of one table of scores.

    `cells` has a row for each score: its `dataset`, `method`, `seed` and `fold`, and its `line` and `column`.
    Only `read_scores` validates the numbers, so a method that is not compared cannot cause an error.
    """

    def __init__(self, source: Path | pd.DataFrame, options: ScoreOptions) -> None:
        self._options = options
        self._requested_keys = set(map(make_name_key, options.methods))
        self._texts = texts = _read_texts(source, options)  # loses each column that is given a role
        self._metadata = metadata.get_metadata(texts)
        self.path = Path(self._metadata.path)
        self.location = f"{self.path}, line {self._metadata.header_line}"
        self.notes = self._metadata.notes
        self.metric_name = ""
        self.header_role = ""  # in a wide table, whether the headers name each "method" or each "dataset"
        self._numbers = texts.map(cache(lambda text: _DECORATION.sub("", text).strip()))
        self._values = self._numbers.map(cache(lambda text: parse_number(text, options.read_options.decimal)))
        self._values = self._values.astype(float)
        self._is_word = self._values.isna() & ~self._numbers.isin([*MISSING_MARKERS, "inf", "-inf"])
        self.cells = self._drop_summaries(self._locate_cells())

    def read_scores(self, methods: Collection[str]) -> pd.DataFrame:
        """Return the `cells` of `methods`, with their `score` (NaN if missing) and `location`."""
        cells = self.cells[self.cells["method"].isin([*methods, ""])].assign(score=np.nan)
        for name, lines in cells.groupby("column")["line"]:
            texts = self._numbers.loc[lines, name]
            if (is_word := self._is_word.loc[lines, name]).any():
                raise metadata.make_value_error(texts, is_word, "holds {}; enter a number, or leave it empty")
            cells.loc[lines.index, "score"] = parse_numbers(texts, self._options.read_options.decimal)
        cells["location"] = [f"{self.path}, line {line}" for line in cells["line"]]
        for role in ("dataset", "method"):
            for location in cells.loc[(cells[role] == "") & cells["score"].notna(), "location"]:
                raise UserError(f"{location}: a score has no {role}; name it")
        return cells[(cells["dataset"] != "") & (cells["method"] != "")]

    def _locate_cells(self) -> pd.DataFrame:
        options = self._options
        datasets = [require_column(self._texts, name) for name in options.dataset_columns]
        method = options.method_column and require_column(self._texts, options.method_column)
        if method in datasets:
            raise UserError(f"--dataset-column and --method-column are both {method!r}: change one")
        self._stated_columns = [*datasets, method]
        replicates = {role: self._pop_replicate_ids(role) for role in ("seed", "fold")}
        score = self._select_metric_rows()
        datasets = datasets or self._find_columns("dataset")[:1]
        method = method or next(iter(self._find_columns("method")), None)
        labels = [name for name in self._texts if name in (*datasets, method) or self._is_label(name)]
        if len(datasets) <= 1 and not (datasets and method):
            datasets, method = self._infer_long_roles(labels, datasets, method)
        if datasets and method:
            cells = self._locate_long_cells(datasets, method, score)
        else:
            self.header_role = "dataset" if method else "method"
            cells = self._locate_wide_cells(self._find_stub([method] if method else datasets, labels), score)
        names, name_seeds = zip(*map(split_seed, cells["dataset"]), strict=True)
        seeds, folds = (ids[cells["line"]].to_numpy() for ids in replicates.values())
        return cells.assign(dataset=names, seed=np.where(name_seeds, name_seeds, seeds), fold=folds)

    def _is_label(self, name: str) -> bool:
        """Return whether most of the column's distinct, non-missing cells are not numbers."""
        lines = self._numbers[name].drop_duplicates().index
        return self._is_word.loc[lines, name].sum() > self._values.loc[lines, name].count()

    def _has_fractions(self, name: str) -> bool:
        return not self._is_label(name) and (self._values[name] % 1 > 0).any()

    def _find_columns(self, role: str) -> list[str]:
        """Return the columns whose header declares `role` and that hold labels or integers, best first."""
        names = [name for name in self._texts if name not in self._stated_columns]
        pairs = product(HEADERS[role].split("|"), names)
        return [name for header, name in pairs if is_header(name, header) and not self._has_fractions(name)]

    def _list_numeric_columns(self, labels: Collection[str]) -> list[str]:
        names = self._texts.columns.drop([*labels, *self._metadata.unnamed_columns], errors="ignore")
        return [name for name in names if not self._is_label(name)]

    def _list_means(self, labels: Collection[str]) -> list[str]:
        return [name for name in self._list_numeric_columns(labels) if not has_word(name, _DEVIATION)]

    def _pop_replicate_ids(self, role: str) -> pd.Series:
        """Remove the columns of seeds or of folds, and their summary rows. Return each row's joined ids."""
        ids = pd.Series("", self._values.index)
        for name in self._find_columns(role):
            if [name] == list(filter(self._is_label, self._texts)) and self._texts[name].is_unique:
                continue  # it names the rows, and its header describes the other columns, as in `Resamples:`
            texts = self._texts.pop(name)
            ids = (ids + " " + texts).str.strip()
            is_summary = texts.map(lambda text: has_word(text, _SUMMARY))
            self._add_exclusion_note(texts[is_summary])
            self._texts = self._texts[~is_summary]
        return ids

    def _select_metric_rows(self) -> str | None:
        """Keep the rows of one metric, if a column names each row's. Return `--score` unless it was used."""
        score = self._options.score
        for column in self._find_columns("metric")[:1]:
            metrics = self._texts.pop(column)
            matches = [name for name in metrics.unique() if make_name_key(name) == make_name_key(score or "")]
            names = matches or [name for name in metrics.unique() if not has_word(name, _DEVIATION)]
            if len(names) != 1:
                raise self._make_error(f"the rows hold {format_list(names)}; choose one with --score")
            self.metric_name = names[0]
            self._texts = self._texts[metrics == names[0]]
            return None if matches else score
        return score

    def _infer_long_roles(self, labels: list[str], datasets: list[str], method: str | None) -> tuple:
        """Complete the dataset and method columns if two label columns are crossed, as in a long table."""
        texts = self._texts[labels].replace("", None)
        counts = texts.nunique()[texts.nunique() < texts.count()].sort_values(ascending=False)
        crossed = [
            (first, second)
            for first, second in product(datasets or counts.index, [method] if method else counts.index)
            if first in counts and second in counts and not is_header(second, "target")
            if texts.groupby([first, second]).ngroups > counts[[first, second]].max()
        ]
        if not crossed:
            return datasets, method
        first, second = crossed[0]
        # Of two undeclared roles, only one assignment may leave enough datasets for a test.
        max_count = 2 if counts[second] < MIN_DATASET_COUNT <= counts[first] else 1
        has_one_score = self._options.score or len(self._list_means(labels)) == 1
        if len(crossed) > max_count or not (method or has_one_score):
            cause = f"the labels in {first!r} and {second!r} could name datasets or methods"
            raise self._make_error(f"{cause}; specify --dataset-column and --method-column")
        self.notes.append(f"read {first!r} as the datasets and {second!r} as the methods")
        return [first], second

    def _locate_long_cells(self, datasets: list[str], method: str, score: str | None) -> pd.DataFrame:
        names = self._list_means([*datasets, method])
        preferred = [name for name in names if is_header(name, "score|arrmse")]
        names = preferred or [name for name in names if has_word(name, _METRIC)] or names
        if not (names := [require_column(self._texts, score)] if score else names):
            raise self._make_error("no column holds scores; add one named score")
        if len(names) > 1:
            choices = " or ".join(map(repr, names[:8]))
            raise self._make_error(f"the score could be {choices}; name it with --score")
        self.metric_name = self.metric_name or names[0]
        cells = {"dataset": list(map(" / ".join, self._texts[datasets].to_numpy())), "column": names[0]}
        return pd.DataFrame(cells | {"method": self._texts[method].to_numpy(), "line": self._texts.index})

    def _find_stub(self, declared: list[str], labels: list[str]) -> list[str]:
        """Return the columns that name the rows of a wide table; none if the rows have no names."""
        if self._options.dataset_columns:
            return declared
        if labels:  # labels further to the right are remarks, or the names of winners
            start = labels.index((declared or labels)[0])
            return [*labels[:start], *takewhile(labels.__contains__, self._texts.loc[:, labels[start] :])]
        name, *others = self._texts
        values = self._values.loc[self._texts.index, name]
        if make_name_key(name) in self._requested_keys or not others:
            return []
        if (
            name in self._metadata.unnamed_columns
            or is_header(name, "id|no|name")
            or is_counter(list(values))
        ):
            return [name]
        is_sorted = values.is_monotonic_increasing or values.is_monotonic_decreasing
        if not (is_sorted and len(values) >= MIN_DATASET_COUNT) and self._is_on_scale(name, others):
            return []
        if values.is_unique and not self._has_fractions(name) and all(map(self._has_fractions, others)):
            self.notes.append(f"read the integers in {name!r} as the datasets' ids")
            return [name]
        hint = f"specify --dataset-column {name!r}, or list all methods with --methods"
        raise self._make_error(f"column {name!r} could name the datasets or hold a method's scores; {hint}")

    def _is_on_scale(self, name: str, others: list[str]) -> bool:
        """Return whether the column is within `_MAX_SCALE_RATIO` of the `others` in most rows."""
        sizes = self._values.loc[self._texts.index].abs().dropna(subset=name)
        low, high = sizes[others].min(axis=1), sizes[others].max(axis=1)
        return not sizes[name].between(low / _MAX_SCALE_RATIO, high * _MAX_SCALE_RATIO).mean() <= 0.75

    def _select_score_columns(self, stub: list[str]) -> dict[str, str]:
        """Drop deviations, sizes and ranks, and name the other columns: `a_mean` beside `a_std` is `a`."""
        names, means = self._list_numeric_columns(stub), self._list_means(stub)
        stems = {name: name if names == means else _MEAN_AFFIX.sub("", name) for name in names}
        methods = [name for name in means if not has_word(stems[name], _SUMMARY)] or means[:1]
        methods = list(filter(self._has_fractions, methods)) or methods

        def is_score_column(name: str) -> bool:
            if name in methods or not methods or make_name_key(name) in self._requested_keys:
                return True
            if name not in means and len(names) == 2 * len(means) > 2:  # every method has its deviation
                return False
            is_count = self._has_fractions(methods[0]) and not self._has_fractions(name)
            if has_word(name, "mean|median") and not has_word(name, "ranks?"):  # a baseline, however poor
                return True
            return self._is_on_scale(name, methods) and not (is_count and has_word(name, _SUMMARY))

        return {name: unescape_csv_formula(stems[name]) for name in filter(is_score_column, names)}

    def _locate_wide_cells(self, stub: list[str], score: str | None) -> pd.DataFrame:
        names = {require_column(self._texts, score): score} if score else self._select_score_columns(stub)
        if not names:
            raise self._make_error("expected a column of scores for each method, or a long table")
        if all(has_word(name, _METRIC) for name in names):
            self.metric_name = self.metric_name or next(iter(names))
        used_names = {*stub, *names, *self._metadata.unnamed_columns}
        self._add_exclusion_note([name for name in self._texts if name not in used_names])
        rows = self._build_row_names(stub)[(self._texts[list(names)] != "").any(axis=1)]
        cells = [(names[name], name, line, row_name) for name in names for line, row_name in rows.items()]
        row_role = "method" if self.header_role == "dataset" else "dataset"
        return pd.DataFrame(cells, columns=[self.header_role, "column", "line", row_role])

    def _build_row_names(self, stub: list[str]) -> pd.Series:
        """Name the rows by the first stub column that distinguishes them, or else by the whole stub."""
        labels = filled = self._texts[stub]
        if not stub:
            self.notes.append("no column names the datasets, so each row counts as one dataset")
            return pd.Series([f"row {number}" for number in range(1, len(labels) + 1)], labels.index)
        if len(stub) > 1 or self._texts.shape[1] < self._values.shape[1]:
            filled = labels.replace("", None).ffill().fillna("")  # a label may be in its first row only
        is_summary = labels.map(lambda text: has_word(text, _SUMMARY)).any(axis=1)
        distinct = filled[~is_summary].drop_duplicates()
        names = [name for name in stub if distinct[name].is_unique][:1] or stub
        row_names = filled[names].agg(" / ".join, axis=1)
        return row_names.mask(is_summary & (labels[names[-1]] == ""), labels.agg("".join, axis=1))

    def _drop_summaries(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Drop the methods, and then the datasets, whose scores are statistics of the others' scores."""
        values = self._values.stack()[list(zip(cells["line"], cells["column"], strict=True))].to_numpy()
        counts = cells.groupby(["dataset", "method", "seed", "fold"]).cumcount()  # subtotals share a label
        keyed = cells.assign(value=values, dataset=cells["dataset"] + "\n" + counts.astype(str))
        keyed["error"] = keyed["value"].map(cache(layout.get_rounding_error), na_action="ignore")
        for role, other in (("method", "dataset"), ("dataset", "method")):
            pivot = partial(keyed.pivot_table, index=role, columns=other, dropna=False, sort=False)
            labels = _find_summaries(pivot("value"), pivot("error"), are_datasets=role == "dataset")
            labels = [label for label in labels if make_name_key(label) not in self._requested_keys]
            self._add_exclusion_note([label.partition("\n")[0] for label in labels])
            keyed = keyed[~keyed[role].isin(labels)]
        return cells.loc[keyed.index]

    def _make_error(self, cause: str) -> UserError:
        return UserError(f"{self.location}: {cause}")

    def _add_exclusion_note(self, names: Collection[str]) -> None:
        if len(names):
            self.notes.append(f"excluded as neither datasets nor methods: {format_list(sorted(set(names)))}")


def has_word(name: str, pattern: str) -> bool:
    """Return whether a word of `name` matches `pattern`, as `rmse` does in `testRmse` and `test_RMSE`."""
    words = re.findall(r"[^\W_]+|±", re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID)", " ", name).casefold())
    return bool(re.search(rf"(?<!\S)({pattern})(?!\S)", " ".join(words)))


def is_header(name: str, pattern: str) -> bool:
    """Return whether `name` matches `pattern`, as `Data sets` and `dataset.id` match `dataset`."""
    affixes = "(name|id|no|idx|index|cv|outer)*"
    return bool(re.fullmatch(f"{affixes}({pattern})s?{affixes}", re.sub(r"[\W_]", "", name).casefold()))


def is_counter(values: list) -> bool:
    """Return whether `values` count from 0 or 1."""
    return len(values) > 1 and values in (list(range(len(values))), list(range(1, len(values) + 1)))


def _find_summaries(table: pd.DataFrame, errors: pd.DataFrame, are_datasets: bool) -> list[str]:
    """Return the labels of the rows of `table` that summarise other rows, up to their rounding `errors`."""
    is_labelled = np.array([has_word(label, _SUMMARY) for label in table.index], bool)
    errors = errors.where(table % 1 > 0, errors.stack().median())  # 1.0 may stand for 1.000
    positions = np.arange(len(table))
    is_summary = np.zeros(len(table), bool)
    for index in positions[is_labelled | (positions >= len(table) - _MAX_FOOTER_LENGTH)]:
        row = table.iloc[index].dropna()
        tolerance = errors.iloc[index].min() + errors.stack().median()
        is_above = (positions < index) & ~is_summary
        if is_labelled[index]:
            is_in_group = is_above & (positions > positions[is_summary].max(initial=-1))  # for a subtotal
            checks = list(product([is_above, is_in_group, ~is_labelled], layout.STATISTICS))
            is_summary[index] = is_summary[index - 1] or (
                are_datasets and _is_test_result(row, table[is_above])
            )
        else:  # a row can be shown to be a mean if it has no label, or if the rows above vary enough
            is_varied = is_above.sum() >= 3 and (table[is_above].std() > 10 * tolerance).sum() >= 3
            checks = [(is_above, np.mean)] if is_varied or row.name[:1] == "\n" else []
        for mask, statistic in checks:
            columns = ((table.loc[mask, name].dropna().to_numpy(), value) for name, value in row.items())
            matches = (len(data) > 1 and abs(statistic(data) - value) <= tolerance for data, value in columns)
            is_summary[index] |= not row.empty and all(matches)
    return list(table.index[is_summary])


def _is_test_result(row: pd.Series, scores: pd.DataFrame) -> bool:
    """Return whether `row` holds average ranks, counts beside fractional `scores`, or p-values."""
    are_ranks = (
        len(row) > 1 and row.between(1, len(row)).all() and abs(row.mean() - (len(row) + 1) / 2) < 0.05
    )
    are_counts = row.isin(range(len(scores) + 1)).all() and (scores % 1 > 0).any(axis=None)
    are_p_values = has_word(str(row.name), "^p values?") and row.between(0, 1).all()
    return are_ranks or (are_counts and row.nunique() != 1) or are_p_values


def _read_texts(source: Path | pd.DataFrame, options: ScoreOptions) -> pd.DataFrame:
    """Return a file, or a DataFrame as if saved by `to_csv`, as normalised text that is indexed by line."""
    if isinstance(source, Path):
        expected_names = ["dataset", "method", "model", "score", "arrmse", *options.dataset_columns]
        table = read_table(source, options.read_options, expected_names, verbatim=True)
    elif source.empty:
        raise UserError("the DataFrame holds no scores: fill in its cells")
    else:
        is_numbered = source.index.names == [None] and source.index.dtype.kind == "i"
        table = source.reset_index(drop=is_numbered, allow_duplicates=True)
        table.index += 2
        table.columns = [" ".join(map(str, np.atleast_1d(name))).strip() for name in table]
        table.attrs = {"lwrdg": metadata.TableMetadata("the DataFrame", header_line=1)}
    is_repeated = table.columns.duplicated(keep=False) & [has_word(name, _SUMMARY) for name in table]
    table = metadata.wrap_frame(table.loc[:, ~is_repeated]).astype(object).map(metadata.format_cell)
    table = table.map(cache(lambda text: unescape_csv_formula(metadata.normalise_text(text))))
    name, *other_cells = table.iloc[0]  # below two header rows, pandas writes the index's name alone
    if is_header(name, HEADERS["dataset"]) and not any(other_cells) and name not in table:
        return table.iloc[1:].rename(columns={table.columns[0]: name})
    return table
