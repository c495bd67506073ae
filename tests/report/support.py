"""Run directories with synthetic scores, and readers of a report's output."""

import csv
from html.parser import HTMLParser

import numpy as np
import pandas as pd

from lwrdg_cli.experiment.config_schema import find_config, read_config
from lwrdg_cli.experiment.definition import TableLayout
from lwrdg_cli.experiment.run_directory import FOLD_COLUMNS, FORMAT, Manifest, Run, write_run
from lwrdg_cli.report.published import load_published_scores


def make_synthetic_scores(datasets=7, methods=("a", "b", "c"), seed=0):
    """Return scores [dataset, method], in which each method is slightly worse than the one before."""
    names = [f"set{index}" for index in range(datasets)] if isinstance(datasets, int) else datasets
    generator = np.random.default_rng(seed)
    scores = generator.uniform(0.2, 0.8, (len(names), 1)) + generator.normal(
        0, 0.01, (len(names), len(methods))
    )
    return pd.DataFrame(scores + 0.02 * np.arange(len(methods)), index=names, columns=list(methods))


def make_synthetic_run(directory, table, layouts=(), comparable=False, fold_count=0, scoring="per-fold"):
    """Write a run directory for `table` [dataset, method], in which NaN stands for a failure."""
    generator = np.random.default_rng(0)
    scores = []
    fold_rows = []
    for dataset, row in table.iterrows():
        for method, score in row.items():
            common_fields = {"dataset": dataset, "method": method, "seconds": 1.0}
            error = "ValueError: <b>no</b>" if np.isnan(score) else ""
            scores.append(
                {
                    **common_fields,
                    "arrmse": score,
                    "pooled_arrmse": score + 0.1,
                    "scoring": scoring,
                    "error": error,
                }
            )
            for fold in range(0 if error else fold_count):
                k = None if method.startswith("global") else generator.choice([10, 20, 40, 80])
                fold_rows.append(
                    {
                        **common_fields,
                        "fold": fold,
                        "k": k,
                        "arrmse": score * generator.normal(1, 0.1),
                        "test_rows": 9,
                    }
                )
    layouts = layouts or [TableLayout(name="table", groups=[list(table.columns)])]
    manifest = {
        "format": FORMAT,
        "name": "synthetic",
        "tables": [layout.model_dump(mode="json") for layout in layouts],
        "comparable": {"datasets": list(table.index) if comparable else [], "methods": list(table.columns)},
    }
    by_fold = pd.DataFrame(fold_rows, columns=list(FOLD_COLUMNS)).astype({"k": "Int64"})
    write_run(Run(pd.DataFrame(scores), by_fold, Manifest(**manifest)), directory)
    return directory


def make_paper_sized_run(directory, config_name):
    """Write a run directory for a packaged config, with the published scores plus noise."""
    config = read_config(find_config(config_name))
    table = load_published_scores().unstack()[list(config.methods)]
    table += np.random.default_rng(0).normal(0, 0.005, table.shape)
    return make_synthetic_run(directory, table, list(config.tables.values()), comparable=True, fold_count=10)


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def get_words_after(label, text):
    """Return the words after `label` in each line that starts with it."""
    return [line.removeprefix(label).split() for line in text.splitlines() if line.startswith(f"{label}  ")]


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.links = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)
