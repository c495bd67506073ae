"""The display tables of a `Comparison`: its scores in the paper's layout, then its statistical tests."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import isnan, nan

import numpy as np

from lwrdg_cli.errors import format_count
from lwrdg_cli.methods.registry import PAPER_METHODS
from lwrdg_cli.report.comparison import (
    Comparison,
    PairTest,
    PosthocResult,
    Ranking,
    ScoreTable,
)
from lwrdg_cli.report.render import (
    Cell,
    Column,
    ColumnGroup,
    DisplayTable,
    Row,
    format_number,
    make_cells,
    make_column_group,
    make_p_value_cell,
)
from lwrdg_cli.report.statistics import (
    ALPHA,
    MIN_DATASET_COUNT,
    compute_median_interval,
    count_required_datasets,
)

_MAX_LISTED_DATASETS = 30
_MAX_PRINTED_PAIRS = 28  # of eight methods; more would scroll the scores off the terminal
_PAPER_FORM, _STANDARD_FORM = "Paper's form", "Standard form"
_STANDARD_FRIEDMAN_LEGEND = (
    "on the unrounded scores, corrected for ties; Holm's adjustment is over these rows. "
    "The range is a dataset's highest score minus its lowest; noise alone makes it positive."
)
_PAPER_FRIEDMAN_LEGEND = "on the printed cells, with no correction for ties."
_STANDARD_WILCOXON_LEGEND = (
    "two-sided, on the unrounded scores; Holm's adjustment is over these rows. "
    "A large p does not show that two methods are equal: read the median difference, first minus second, "
    "with its 95% interval."
)
_PAPER_WILCOXON_LEGEND = (
    "one-sided (the first method is better), by the normal approximation, on the printed cells."
)
_PAIR_COLUMNS = (
    make_column_group("Datasets", "Won", "Tied", "Lost"),
    make_column_group("Difference", "Median", "95% from", "to"),
)


def build_display_tables(comparison: Comparison) -> list[DisplayTable]:
    """Return the table of scores, followed by the tables of the tests that apply to it."""
    tables = [build_score_table(comparison)]
    if any(not isnan(holm_p) for _, holm_p in comparison.friedman_tests):
        tables.append(_build_friedman_table(comparison))
    if has_pairs := comparison.pair_tests and len(comparison.scores.datasets) > 1:
        tables.append(_build_wilcoxon_table(comparison))
    shows_posthoc = comparison.layout.posthoc == "nemenyi" or (not has_pairs and len(comparison.groups) == 1)
    if shows_posthoc and comparison.posthoc:
        tables += build_posthoc_tables(comparison, comparison.posthoc)
    if comparison.bayesian_tests:
        tables.append(_build_bayesian_table(comparison))
    return tables


def build_score_table(comparison: Comparison) -> DisplayTable:
    """Return the scores by dataset and method, with the best of each group in bold and the ranks below."""
    scores = comparison.scores
    body = [make_cells([dataset]) for dataset in scores.datasets]
    # A grouped method is compared with its group, and an ungrouped method with all methods.
    scopes = [(group, group) for group in comparison.groups]
    for methods, compared_methods in [*scopes, (comparison.ungrouped_methods, comparison.methods)]:
        best_losses = np.fmin.reduce(scores.round_as_printed(scores.get_losses(compared_methods)), axis=1)
        for method in methods:
            losses = scores.get_losses([method])[:, 0]
            is_best = (scores.round_as_printed(losses) == best_losses) & (len(compared_methods) > 1)
            for row, loss, is_bold in zip(body, losses.tolist(), is_best.tolist(), strict=True):
                row.append(Cell(scores.format_cell(row[0].text, method, scores.sign * loss), is_bold))
    bold_scope = "its group" if len(comparison.groups) > 1 else "its row"
    if comparison.ungrouped_methods:
        bold_scope += " or, for an added method, its row"
    legend = _format_score_legend(scores, bold_scope)
    if comparison.is_paper_table:
        legend += " Bold and average ranks go by the printed cells, as in the paper."
    return DisplayTable(
        title=comparison.title,
        stub=["Dataset"],
        column_groups=build_method_columns(comparison),
        body=body,
        footer=_build_footer(comparison) if len(body) > 1 else [],
        caveats=_list_caveats(comparison),
        legend=legend,
    )


def build_method_columns(comparison: Comparison) -> list[ColumnGroup]:
    """Return a column group for each group of methods, and one for the ungrouped methods."""
    groups = [_make_method_group(group) for group in comparison.groups]
    if methods := comparison.ungrouped_methods:
        groups.append(ColumnGroup("added", [Column(method, method) for method in methods]))
    return groups


def build_added_method_tables(comparison: Comparison) -> list[DisplayTable]:
    """Summarise the added methods against the best other method on each dataset, and test them."""
    scores = comparison.scores
    added = comparison.layout.added
    others = [method for method in comparison.methods if method not in added]
    body = []
    for dataset, losses in (scores.sign * scores.table[others]).iterrows():
        best_other = losses.idxmin() if losses.notna().any() else others[0]
        row_scores = scores.table.loc[dataset, [*added, best_other]]
        printed_losses = scores.round_as_printed(scores.sign * row_scores.to_numpy())
        is_best = (printed_losses == np.fmin.reduce(printed_losses)).tolist()
        texts = [scores.format_cell(dataset, method, score) for method, score in row_scores.items()]
        body.append([*make_cells([dataset, best_other]), *map(Cell, texts, is_best, strict=True)])
    table = DisplayTable(
        title=f"{', '.join(added)} against the best of {format_count(len(others), 'other method')}",
        stub=["Dataset", "Best other"],
        column_groups=[make_column_group("", *added, "Best other")],
        body=body,
        caveats=[comparison.layout.note],
        legend=_format_score_legend(scores, "its row"),
    )
    if len(body) < MIN_DATASET_COUNT:
        return [table]
    bayesian_tables = [_build_bayesian_table(comparison)] if comparison.bayesian_tests else []
    return [table, _build_wilcoxon_table(comparison), *bayesian_tables]


def build_posthoc_tables(comparison: Comparison, posthoc: PosthocResult) -> list[DisplayTable]:
    """Return the ranks with a triangle of the adjusted p-values, and each p-value with its effect size."""
    method_count = len(posthoc.ranks)
    body = [
        make_cells([f"({index + 1}) {method}", format_number(rank)])
        + [make_p_value_cell(p, p < ALPHA) for p in posthoc.adjusted_p[index, :index].tolist()]
        + [Cell()] * (method_count - 1 - index)
        for index, (method, rank) in enumerate(posthoc.ranks.items())
    ]
    caveats = describe_excluded_datasets([("all pairs", posthoc.excluded_datasets)])
    if posthoc.test_name == "nemenyi":
        title = "Nemenyi's test of all pairs"
        heading = "p against"
        description = "On the average ranks"
    else:
        title = "Wilcoxon signed-rank tests of all pairs"
        heading = "Holm p against"
        description = "Two-sided, with Holm's adjustment over all these pairs"
        caveats += _describe_low_power(posthoc.dataset_count, method_count * (method_count - 1) // 2)
    labels = [f"({number})" for number in range(1, method_count)]
    legend = f"{description}. Bold: p below {ALPHA}. {describe_coverage(comparison.scores)}"
    matrix = DisplayTable(
        title=title,
        stub=["Method"],
        column_groups=[make_column_group("", "Rank"), make_column_group(heading, *labels)],
        body=body,
        caveats=caveats,
        legend=legend,
        kind="all-pairs",
    )
    pair_rows = _make_pair_rows(comparison, posthoc.pair_tests)
    for row, p in zip(pair_rows, posthoc.adjusted_p[np.triu_indices(method_count, 1)].tolist(), strict=True):
        row.append(make_p_value_cell(p, p < ALPHA))
    effect_sizes = DisplayTable(
        title=f"{title}, with effect sizes",
        stub=["First", "Second"],
        column_groups=[*_PAIR_COLUMNS, make_column_group("", heading.removesuffix(" against"))],
        body=pair_rows,
        caveats=caveats,
        legend=f"The difference is first minus second; its 95% interval is not adjusted. {legend}",
        kind="effect-sizes",
        is_printed=len(pair_rows) <= _MAX_PRINTED_PAIRS,
    )
    return [matrix, effect_sizes]


def _make_method_group(methods: list[str]) -> ColumnGroup:
    """Move what the paper's method names share into the heading: sst-linear over lwrdg and bwr."""
    split_names = [method.split("-") for method in methods]
    if len(methods) < 2 or not set(methods) <= set(PAPER_METHODS) or len(set(map(len, split_names))) > 1:
        return ColumnGroup("", [Column(method, method) for method in methods])
    common_words = [word for word in split_names[0] if all(word in words for words in split_names)]
    labels = ["-".join(word for word in words if word not in common_words) for words in split_names]
    return ColumnGroup("-".join(common_words), list(map(Column, methods, labels, strict=True)))


def _format_score_legend(scores: ScoreTable, bold_scope: str) -> str:
    deviation = "" if scores.deviations is None else ", mean ± standard deviation"
    direction = "higher" if scores.higher_is_better else "lower"
    return f"{scores.metric_label}{deviation}; {direction} is better. Bold: the best in {bold_scope}."


def _build_footer(comparison: Comparison) -> list[Row]:
    """Return the rows of average ranks and, as in the paper, the p-value under each group of two."""
    groups = comparison.groups

    def make_row(
        label: str,
        group_values: list[dict[str, float]],
        make_cell: Callable[[float], Cell] = lambda rank: Cell(format_number(rank)),
    ) -> Row:
        """Look each method up in its group's values. An optional last entry serves the ungrouped methods."""
        values = [
            by_method.get(method, nan)
            for group, by_method in zip(
                [*groups, comparison.ungrouped_methods], [*group_values, {}], strict=False
            )
            for method in group
        ]
        return [Cell(label), *(Cell() if isnan(value) else make_cell(value) for value in values)]

    def make_p_value_row(label: str, p_values: dict[tuple[str, ...], float]) -> Row:
        group_values = [{group[0]: p_values.get(tuple(group), nan)} for group in groups]
        return make_row(label, group_values, make_p_value_cell)

    ranks = [
        (ranking.paper if comparison.is_paper_table else ranking.standard).ranks
        for ranking in comparison.rankings
    ]
    unrounded_ranks = [ranking.standard.ranks for ranking in comparison.rankings[: len(groups)]]
    footer = [make_row("Average rank", ranks[: len(groups)])]
    if ranks[: len(groups)] != unrounded_ranks:
        footer.append(make_row("Average rank, unrounded", unrounded_ranks))
    if comparison.ungrouped_methods:
        footer.append(make_row("Average rank among all", [ranks[-1]] * (len(groups) + 1)))
    tests = comparison.pair_tests
    if comparison.is_paper_table:
        footer.append(
            make_p_value_row(
                "p, paper's form", {(test.first, test.second): test.paper_p for test, _ in tests}
            )
        )
    holm_label = "Holm p, standard form" if comparison.is_paper_table else "Holm p"
    footer.append(make_p_value_row(holm_label, {(test.first, test.second): holm_p for test, holm_p in tests}))
    return [row for row in footer if any(cell.text for cell in row[1:])]


def _list_caveats(comparison: Comparison) -> list[str]:
    scores = comparison.scores
    caveats = [comparison.layout.note] if comparison.layout.note else []
    if scores.pooled_datasets:
        caveats.append(f"Pooled over folds that are too small to score: {', '.join(scores.pooled_datasets)}.")
    if unscored := [method for method in comparison.methods if not scores.has_scores(method)]:
        caveats.append(f"Excluded from the ranks and tests, having no score: {', '.join(unscored)}.")
    caveats += describe_excluded_datasets(
        [
            (f"the ranks of {_describe_group(comparison, ranking)}", ranking.excluded_datasets)
            for ranking in comparison.rankings
            if ranking.methods
        ]
        + [
            (f"{test.first} against {test.second}", test.excluded_datasets)
            for test, _ in comparison.pair_tests
        ]
    )
    counts = [test.dataset_count for test, _ in comparison.pair_tests]
    counts += [ranking.dataset_count for ranking, _ in comparison.friedman_tests]
    if low_counts := [count for count in counts if count < MIN_DATASET_COUNT]:
        subject = "a test" if len(low_counts) == len(counts) else "the tests marked n/a"
        caveats.append(
            f"Too few datasets for {subject}: {max(low_counts)}, where {MIN_DATASET_COUNT} are needed."
        )
    return caveats


def _describe_low_power(dataset_count: int, test_count: int) -> list[str]:
    """Return a caveat if the tests can be run, but no adjusted p-value can be significant."""
    required_count = count_required_datasets(test_count)
    caveat = (
        f"With {dataset_count} datasets, no adjusted p of {format_count(test_count, 'test')} "
        f"can reach {ALPHA}: that takes {required_count}."
    )
    return [caveat] if MIN_DATASET_COUNT <= dataset_count < required_count else []


def describe_excluded_datasets(exclusions: Iterable[tuple[str, list[str]]]) -> list[str]:
    """Return a caveat for each distinct list of datasets in the (test name, datasets) pairs."""
    test_names = defaultdict(list)
    for test_name, datasets in exclusions:
        if datasets:
            test_names[", ".join(datasets)].append(test_name)
    return [
        f"Excluded for a missing score: {datasets} (from {'; '.join(names)})."
        for datasets, names in test_names.items()
    ]


def _describe_group(comparison: Comparison, ranking: Ranking) -> str:
    if len(comparison.groups) == 1 or (ranking is comparison.rankings[-1] and comparison.ungrouped_methods):
        return f"all {format_count(len(ranking.methods), 'method')}"
    return _make_method_group(ranking.methods).heading or ", ".join(ranking.methods)


def describe_coverage(scores: ScoreTable) -> str:
    """Name the datasets behind a table of tests or means, which may be printed apart from its scores."""
    if len(scores.datasets) > _MAX_LISTED_DATASETS:
        return f"Datasets: the {len(scores.datasets):,} of the table of scores."
    return f"Datasets: {', '.join(scores.datasets)}."


def _describe_pair_exclusions(tests: Iterable[PairTest]) -> list[str]:
    return describe_excluded_datasets(
        (f"{test.first} against {test.second}", test.excluded_datasets) for test in tests
    )


def _build_friedman_table(comparison: Comparison) -> DisplayTable:
    body = []
    for ranking, holm_p in comparison.friedman_tests:
        row = make_cells(
            [_describe_group(comparison, ranking), ranking.dataset_count, len(ranking.methods) - 1]
        )
        for result in [ranking.paper, ranking.standard] if comparison.is_paper_table else [ranking.standard]:
            row += [Cell(format_number(result.statistic)), make_p_value_cell(result.p)]
        ranges = np.ptp(comparison.scores.get_complete_losses(ranking.methods)[0], axis=1)
        effect_size = (float(np.median(ranges)) if len(ranges) else nan, *compute_median_interval(ranges))
        range_cells = make_cells(map(comparison.scores.format_value, effect_size))
        body.append([*row, make_p_value_cell(holm_p), *range_cells])
    return DisplayTable(
        title="Friedman tests",
        stub=["Methods"],
        column_groups=[
            make_column_group("", "Datasets", "df"),
            *_make_form_columns(comparison, ["Statistic", "p"], ["Statistic", "p", "Holm p"]),
            make_column_group("Range", "Median", "95% from", "to"),
        ],
        body=body,
        caveats=describe_excluded_datasets(
            (_describe_group(comparison, ranking), ranking.excluded_datasets)
            for ranking, _ in comparison.friedman_tests
        ),
        legend=_format_form_legend(comparison, _PAPER_FRIEDMAN_LEGEND, _STANDARD_FRIEDMAN_LEGEND),
        kind="friedman",
    )


def _make_pair_rows(comparison: Comparison, tests: list[PairTest]) -> list[Row]:
    """Return the names of each pair, followed by its cells of `_PAIR_COLUMNS`."""
    rows = []
    for test in tests:
        differences = [comparison.scores.format_value(value, "+") for value in (test.median, *test.interval)]
        rows.append(make_cells([test.first, test.second, *test.outcomes, *differences]))
    return rows


def _build_bayesian_table(comparison: Comparison) -> DisplayTable:
    tests = [test for test, _ in comparison.bayesian_tests]
    body = _make_pair_rows(comparison, tests)
    for row, (_, probabilities) in zip(body, comparison.bayesian_tests, strict=True):
        row += [Cell(format_number(probability), probability >= 1 - ALPHA) for probability in probabilities]
    caveats = [f"Differences within ±{comparison.rope:g} count as equivalent."]
    caveats += _describe_pair_exclusions(tests)
    if any(test.dataset_count < MIN_DATASET_COUNT for test in tests):
        caveats.append(f"The tests marked n/a have fewer than {MIN_DATASET_COUNT} datasets.")
    return DisplayTable(
        title="Bayesian signed-rank tests",
        stub=["First", "Second"],
        column_groups=[
            *_PAIR_COLUMNS,
            make_column_group("Probability", "First better", "Equivalent", "Second better"),
        ],
        body=body,
        caveats=caveats,
        legend=f"The difference is first minus second. Bold: a posterior probability of {1 - ALPHA} or more. "
        + describe_coverage(comparison.scores),
        kind="bayesian",
    )


def _build_wilcoxon_table(comparison: Comparison) -> DisplayTable:
    tests = [test for test, _ in comparison.pair_tests]
    body = _make_pair_rows(comparison, tests)
    for row, (test, holm_p) in zip(body, comparison.pair_tests, strict=True):
        p_values = [test.paper_p, test.p, holm_p] if comparison.is_paper_table else [test.p, holm_p]
        row += map(make_p_value_cell, p_values)
    added_tests = [test for test in tests if {test.first, test.second} & {*comparison.layout.added}]
    family = added_tests or tests
    standard_legend = _STANDARD_WILCOXON_LEGEND
    if len(family) < len(tests):
        standard_legend = standard_legend.replace(
            "these rows", "the rows with an added method, and separately over the others"
        )
    return DisplayTable(
        title="Wilcoxon signed-rank tests",
        stub=["First", "Second"],
        column_groups=[
            *_PAIR_COLUMNS,
            *_make_form_columns(comparison, ["One-sided p"], ["p", "Holm p"]),
        ],
        body=body,
        caveats=_describe_pair_exclusions(tests)
        + _describe_low_power(max(test.dataset_count for test in family), len(family)),
        legend=_format_form_legend(comparison, _PAPER_WILCOXON_LEGEND, standard_legend),
        kind="wilcoxon",
    )


def _make_form_columns(
    comparison: Comparison, paper_labels: list[str], standard_labels: list[str]
) -> list[ColumnGroup]:
    if comparison.is_paper_table:
        return [
            make_column_group(_PAPER_FORM, *paper_labels),
            make_column_group(_STANDARD_FORM, *standard_labels),
        ]
    return [make_column_group("", *standard_labels)]


def _format_form_legend(comparison: Comparison, paper_legend: str, standard_legend: str) -> str:
    standard_legend += f" {describe_coverage(comparison.scores)}"
    if comparison.is_paper_table:
        return f"{_PAPER_FORM}: {paper_legend} {_STANDARD_FORM}: {standard_legend}"
    return standard_legend[0].upper() + standard_legend[1:]
