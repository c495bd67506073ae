"""The figures in the README and the tables in the docs, recomputed from the committed CSV files."""

import re
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import gmean

from lwrdg_cli.report.statistics import (
    compute_bayesian_signed_rank,
    compute_differences,
    compute_median_interval,
    compute_one_sided_wilcoxon_p,
    compute_two_sided_wilcoxon_p,
)
from tests.commands import invoke_cli

ROOT = Path(__file__).parents[1]
KERNELS = ["linear", "epanechnikov", "tricube", "inverse", "gauss"]
LOCAL_SETTINGS = [(strategy, kernel) for strategy in ("sst", "erc") for kernel in KERNELS]


def read_page(path):
    """Return the page as one line, with ASCII minus signs and without bold or code markers."""
    text = (ROOT / path).read_text(encoding="utf-8")
    return " ".join(text.replace("\N{MINUS SIGN}", "-").replace("**", "").replace("`", "").split())


def read_scores(path, column="arrmse"):
    """Return the scores in `column` of a CSV file as datasets by methods."""
    return pd.read_csv(ROOT / path).pivot_table(index="dataset", columns="method", values=column)


def subtract_scores(scores, first_method, second_method):
    return compute_differences(scores[first_method].to_numpy(), scores[second_method].to_numpy())


def count_wins(scores, first_method, second_method):
    return int((subtract_scores(scores, first_method, second_method) < 0).sum())


def are_equivalent(scores, first_method, second_method):
    _, p_within, _ = compute_bayesian_signed_rank(subtract_scores(scores, first_method, second_method), 0.01)
    return p_within >= 0.95


def format_difference(value):
    return f"{value:+.3f}" if round(value, 3) else "0.000"


@pytest.fixture(scope="module")
def paper_scores():
    return read_scores("results/paper/scores.csv")


@pytest.fixture(scope="module")
def best_k_scores():
    return read_scores("results/curves/scores.csv")


@pytest.fixture(scope="module")
def published_scores():
    return read_scores("data/published.csv")


def test_readme_kernel_verdict(paper_scores):
    pairs = combinations([f"lwrdg-sst-{kernel}" for kernel in KERNELS], 2)
    equivalent_count = sum(are_equivalent(paper_scores, *pair) for pair in pairs)
    assert f"{equivalent_count} of 10 pairs of kernels are equivalent within 0.01" in read_page("README.md")


def test_readme_gravitation_verdict(paper_scores):
    pairs = [
        (f"lwrdg-{strategy}-{kernel}", f"bwr-{strategy}-{kernel}") for strategy, kernel in LOCAL_SETTINGS
    ]
    win_counts = [count_wins(paper_scores, *pair) for pair in pairs]
    equivalent_count = sum(are_equivalent(paper_scores, *pair) for pair in pairs)
    readme = read_page("README.md")
    assert f"it wins on {min(win_counts)} to {max(win_counts)} of {len(paper_scores)} datasets" in readme
    assert f"equivalent within 0.01 in {equivalent_count} of {len(pairs)} settings" in readme


def test_readme_locality_verdict(paper_scores, best_k_scores):
    sst_win_count = count_wins(paper_scores, "lwrdg-sst-linear", "global-sst")
    erc_win_count = count_wins(paper_scores, "lwrdg-erc-linear", "global-erc")
    best_k_win_count = count_wins(best_k_scores, "lwrdg-sst-linear", "global-sst")
    readme = read_page("README.md")
    assert f"they win on {sst_win_count} and {erc_win_count} of 18" in readme
    assert f"local stacking wins on {best_k_win_count} |" in readme


def test_readme_distances_from_published_scores(paper_scores, best_k_scores, published_scores):
    row_counts = pd.read_csv(ROOT / "data/catalogue.csv", index_col="name")["rows"]
    best_k_distances = (best_k_scores - published_scores).abs()[row_counts < 2000]
    overall_distance = np.median((paper_scores - published_scores).abs())
    lwrdg_distance = np.median(best_k_distances.filter(like="lwrdg"))
    bwr_distance = np.median(best_k_distances.filter(like="bwr"))
    readme = read_page("README.md")
    assert f"a median of {overall_distance:.2f} from the published ones" in readme
    assert f"a median of {lwrdg_distance:.3f} from them on the {len(best_k_distances)} datasets" in readme
    assert f"distance weighting lie {bwr_distance:.3f} from them" in readme


def test_readme_auto_against_published_scores(published_scores):
    lowest_published = published_scores.min(axis="columns").drop(["scm1d", "scm20d"])
    ratios = (read_scores("results/beyond/scores.csv")["auto"] / lowest_published).dropna()
    readme = read_page("README.md")
    assert f"on {(ratios < 1).sum()} of the {len(ratios)} comparable datasets" in readme
    assert f"(median ratio {ratios.median():.2f})" in readme


def format_comparison_row(label, scores, first_method, second_method):
    """Return a row of a table of wins in docs/replication.md, as far as its standard p-value."""
    differences = subtract_scores(scores, first_method, second_method)
    low, high = map(format_difference, compute_median_interval(differences))
    paper_form_differences = (scores[first_method].round(3) - scores[second_method].round(3)).to_numpy()
    median = format_difference(np.median(differences))
    return (
        f"| {label} | {(differences < 0).sum()} | {median} ({low}, {high}) "
        f"| {compute_one_sided_wilcoxon_p(paper_form_differences):.3f} "
        f"| {compute_two_sided_wilcoxon_p(differences):.3f} "
    )


@pytest.mark.parametrize(("strategy", "kernel"), LOCAL_SETTINGS)
def test_replication_gravitation_table(paper_scores, strategy, kernel):
    label = f"{strategy.upper()}, {kernel}"
    row = format_comparison_row(label, paper_scores, f"lwrdg-{strategy}-{kernel}", f"bwr-{strategy}-{kernel}")
    assert row in read_page("docs/replication.md")


@pytest.mark.parametrize("strategy", ["sst", "erc"])
def test_replication_locality_table(paper_scores, strategy):
    row = format_comparison_row(
        strategy.upper(), paper_scores, f"lwrdg-{strategy}-linear", f"global-{strategy}"
    )
    assert row in read_page("docs/replication.md")


@pytest.mark.parametrize(("strategy", "kernel"), LOCAL_SETTINGS)
def test_replication_choice_of_k_table(paper_scores, best_k_scores, strategy, kernel):
    cells = [f"LWRDG against BWR: {strategy.upper()}, {kernel}"]
    for scores in (paper_scores, read_scores("results/curves/curves.csv"), best_k_scores):
        differences = subtract_scores(scores, f"lwrdg-{strategy}-{kernel}", f"bwr-{strategy}-{kernel}")
        cells.append(f"{(differences < 0).sum()}, {format_difference(np.median(differences))}")
    assert f"| {' | '.join(cells)} |" in read_page("docs/replication.md")


@pytest.fixture(scope="module")
def field_scores():
    return read_scores("results/field/scores.csv")


@pytest.fixture(scope="module")
def other_paper_scores():
    """Return the published aRRMSE by dataset: Melki et al.'s SVR and SVRCC, and the lowest of all methods."""
    rows = pd.read_csv(ROOT / "data/other_papers.csv")
    scores = rows.pivot_table(index="dataset", columns="method", values="arrmse", aggfunc="min")
    return scores[["SVR", "SVRCC"]].assign(lowest=scores.min(axis="columns"))


def format_row(label, cells):
    return f"| {label} | {' | '.join(cells)} |"


def format_scores(scores):
    return ["n/a" if np.isnan(score) else f"{score:.3f}" for score in scores]


def test_baselines_score_table(field_scores):
    page = read_page("docs/baselines.md")
    rankings = [field_scores.dropna(axis=axis).rank(axis="columns").mean() for axis in ("index", "columns")]
    assert (
        format_row("method", [f"rank on {len(field_scores.dropna())}", "rank on 18", *field_scores.index])
        in page
    )
    for method, scores in field_scores.items():
        ranks = [f"{ranks[method]:.1f}" if method in ranks else "n/a" for ranks in rankings]
        assert format_row(method, ranks + format_scores(scores)) in page


def test_baselines_counts_scores_worse_than_mean():
    rows = pd.read_csv(ROOT / "results/field/scores.csv").query(
        "dataset in ('sf1', 'sf2') and method != 'mean'"
    )
    per_fold_count, pooled_count = (rows[["arrmse", "pooled_arrmse"]] > 1).sum()
    sentence = (
        f"{per_fold_count} of the {len(rows)} other scores are worse than mean, and {pooled_count} with"
    )
    assert sentence in read_page("docs/baselines.md")


def test_baselines_explains_local_pls_on_rf2():
    folds = pd.read_csv(ROOT / "results/field/folds.csv").query("dataset == 'rf2' and method == 'local-pls'")
    *others, worst = sorted(folds["arrmse"])
    sentence = f"an aRRMSE of {worst:.0f}; the other nine folds average {np.mean(others):.2f}"
    assert sentence in read_page("docs/baselines.md")


def test_baselines_comparison_table(field_scores):
    page = read_page("docs/baselines.md")
    pooled = read_scores("results/field/scores.csv", "pooled_arrmse")
    pairs = re.findall(r"\| (\S+) against (\S+) \|", page)
    assert len(pairs) == 9
    for first, second in pairs:
        differences = subtract_scores(field_scores[[first, second]].dropna(), first, second)
        low, high = map(format_difference, compute_median_interval(differences))
        cells = [
            f"{(differences < 0).sum()} of {len(differences)}",
            str((pooled[first] < pooled[second]).sum()),
            f"{format_difference(np.median(differences))} ({low}, {high})",
            f"{compute_two_sided_wilcoxon_p(differences):.3f}".replace("0.000", "< 0.001"),
            f"{compute_bayesian_signed_rank(differences, 0.01)[1]:.2f}",
        ]
        assert format_row(f"{first} against {second}", cells) in page


def test_replication_counts_wins_over_single_target_models(field_scores):
    page = read_page("docs/replication.md")
    for method in "lwrdg-sst-linear", "lwrdg-erc-linear":
        differences = subtract_scores(field_scores, method, "global-st")
        assert f"on {(differences < 0).sum()} (p = {compute_two_sided_wilcoxon_p(differences):.3f})" in page


def test_baselines_other_papers_table(field_scores, other_paper_scores):
    page = read_page("docs/baselines.md")
    ours = field_scores.loc[other_paper_scores.index]
    assert format_row("source", other_paper_scores.index) in page
    labels = {"SVR": "SVR, published", "SVRCC": "SVRCC, published", "lowest": "the lowest published"}
    for label, scores in (
        ours[["svr", "svr-chain", "auto"]].join(other_paper_scores.rename(columns=labels)).items()
    ):
        assert format_row(label, format_scores(scores)) in page
    svr_ratio, chain_ratio = (
        gmean(ours[method] / other_paper_scores[reference])
        for method, reference in (("svr", "SVR"), ("svr-chain", "SVRCC"))
    )
    assert svr_ratio <= 1.05
    assert f"svr has {svr_ratio:.2f} times the published SVR's aRRMSE" in page
    assert f"svr-chain {chain_ratio:.2f} times SVRCC's" in page


def test_readme_auto_against_other_papers(other_paper_scores):
    ratios = (read_scores("results/beyond/scores.csv")["auto"] / other_paper_scores["lowest"]).dropna()
    assert f"other papers on {(ratios < 1).sum()} of {len(ratios)}" in read_page("README.md")


def test_auto_score_and_ratio_tables():
    page, scores = read_page("docs/auto.md"), read_scores("results/beyond/scores.csv")
    scores["pooled"] = read_scores("results/beyond/scores.csv", "pooled_arrmse")["auto"]
    for dataset, row in scores[["auto", "pooled", "extra-trees", "knn", "lwrdg-erc-linear"]].iterrows():
        assert format_row(dataset, format_scores(row)) in page
    for method in ("extra-trees", "lwrdg-erc-linear"):
        ratios = scores["auto"] / scores[method]
        cells = [
            f"{(ratios < 1).sum()} of {len(ratios)}",
            f"{gmean(ratios):.2f}",
            f"{ratios.median():.2f}",
            f"{ratios.max():.3f}, on {ratios.idxmax()}",
        ]
        assert format_row(method, cells) in page


def test_auto_contiguous_table():
    scores = read_scores("results/beyond-contiguous/scores.csv")
    scores["global-erc"] = read_scores("results/checks/contiguous/scores.csv")["global-erc"]
    for dataset, row in scores[["auto", "extra-trees", "knn", "global-erc"]].iterrows():
        assert format_row(dataset, format_scores(row)) in read_page("docs/auto.md")


def test_field_results_lack_only_cv_variants_on_rf2_and_scm1d(field_scores):
    is_missing = field_scores.isna().stack()
    assert len(field_scores) == 18
    assert set(is_missing.index[is_missing]) == set(
        product(["rf2", "scm1d"], ["global-sst-cv", "global-erc-cv"])
    )


@pytest.mark.parametrize("name", ["field", "beyond", "beyond-contiguous"])
def test_committed_folds_have_absolute_errors(name):
    assert pd.read_csv(ROOT / "results" / name / "folds.csv")["absolute_errors"].notna().all()


def test_paper_results_have_mae(tmp_path):
    result = invoke_cli("report", ROOT / "results/paper", "--metric", "mae", "--out", tmp_path / "mae")
    assert result.exit_code == 0
    assert "MAE" in result.stdout
    assert "n/a" not in result.stdout
