"""Add model files to `format_1`, each with a CSV file of new rows and their expected predictions.

    python -m tests.persistence.write_fixtures

An existing file is never rewritten: it stands for the files that users have saved.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from lwrdg_cli import fit_model, save_model
from tests.persistence.support import TARGETS, make_new_rows, make_table

DIRECTORY = Path(__file__).parent / "format_1"
LEVEL = 0.8


def make_plain_tables():
    return make_table(40), make_new_rows()


def make_sparse_tables():
    table = make_table(40)
    return table.assign(y1=table.y1[:25], y2=table.y2[15:]), make_new_rows()


def make_dated_tables():
    """Return a trend with missing targets, and new rows from within and after it."""
    table = make_table(32)
    table["day"] = pd.date_range("2024-01-01", periods=len(table)).strftime("%Y-%m-%d")
    table["y1"] += table.index
    table.loc[::3, "y2"] = np.nan
    return table[:26], table[20:].drop(columns=TARGETS)


def make_grouped_tables():
    table = make_table(72)
    group_ids = np.random.RandomState(0).permutation(len(table)) % 12
    table["site"] = [f"site {group_id}" for group_id in group_ids]
    table[TARGETS] += np.random.RandomState(1).normal(0, 20, (12, 2)).round(3)[group_ids]
    return table, make_new_rows().assign(site=["site 1", "site 99"] * 6)


def make_partly_labelled_tables():
    table, new = make_grouped_tables()
    return table.assign(site=table.site[5:]), new


def make_duplicated_tables():
    return pd.concat([make_table(20)] * 2, ignore_index=True), make_new_rows()


def make_undated_tables():
    """Return a series whose inputs drift too, so that only the file's order shows its dependence."""
    generator = np.random.RandomState(0)
    walks = generator.normal(size=(212, 5)).cumsum(axis=0).round(3)
    table = pd.DataFrame(walks, columns=["a", "b", "c", *TARGETS])
    return table[:200], table.iloc[190::2].drop(columns=TARGETS)


def make_spectra_tables():
    generator = np.random.RandomState(0)
    concentrations = generator.uniform(size=(30, 4))
    bands = np.exp(-((np.linspace(0, 3, 32) - np.arange(4)[:, None]) ** 2))
    table = pd.DataFrame((concentrations @ bands + generator.normal(0, 0.003, (30, 32))).round(4))
    table = table.add_prefix("nm")
    table[TARGETS] = (concentrations[:, :2] ** 2 + generator.normal(0, 0.02, (30, 2))).round(3)
    return table[:24], table[24:].drop(columns=TARGETS)


# By the file's name: the function that makes the tables, the method and its parameters.
CASES = {
    "mean": (make_plain_tables, "mean", {}),
    "least-squares": (make_sparse_tables, "least-squares", {"degree": 2}),
    "random-forest": (make_plain_tables, "random-forest", {"n_estimators": 3}),
    "gradient-boosting": (make_plain_tables, "gradient-boosting", {"max_iter": 3, "min_samples_leaf": 3}),
    "tuned-boosting": (make_plain_tables, "gradient-boosting", {"max_iter": 3}),
    "svr-chain": (make_plain_tables, "svr-chain", {}),
    "global-st": (make_plain_tables, "global-st", {"trees": 2}),
    "global-sst-train": (make_plain_tables, "global-sst-train", {"trees": 2}),
    "global-erc": (make_plain_tables, "global-erc", {"trees": 2}),
    "rlc": (make_plain_tables, "rlc", {"trees": 2, "combinations": 2}),
    "lwrdg-erc-linear": (make_plain_tables, "lwrdg-erc-linear", {"trees": 5, "k": 20}),
    "bwr-sst-gauss": (make_plain_tables, "bwr-sst-gauss", {"trees": 5, "k": 20}),
    "knn-manhattan": (make_undated_tables, "knn", {"metric": "manhattan"}),
    "knn-pls": (make_grouped_tables, "knn", {"metric": "pls"}),
    "knn-forest": (make_plain_tables, "knn", {"metric": "forest"}),
    "imported-class": (make_dated_tables, "sklearn.linear_model.Ridge", {"alpha": 3}),
    "split-contiguous": (make_plain_tables, "sklearn.linear_model.Ridge", {}),
    "split-forward": (make_plain_tables, "sklearn.linear_model.Ridge", {}),
    "split-group": (make_grouped_tables, "sklearn.linear_model.Ridge", {}),
    "split-partly-labelled": (make_partly_labelled_tables, "sklearn.linear_model.Ridge", {}),
    "split-duplicates": (make_duplicated_tables, "sklearn.linear_model.Ridge", {}),
    "local-least-squares": (make_plain_tables, "least-squares", {"weighting": "distance", "k": 20}),
    "local-ridge": (make_plain_tables, "lwrdg_cli.LWRDGRegressor", {"regressor": "ridge", "k": 20}),
    "pls": (make_plain_tables, "pls", {}),
    "local-pls": (make_plain_tables, "local-pls", {}),
    "local-auto": (make_spectra_tables, "local-auto", {}),
    "auto": (make_spectra_tables, "auto", {}),
    "auto-dated": (make_dated_tables, "auto", {}),
}
# Further arguments of `fit_model`, by the file's name.
OPTIONS = {
    "split-contiguous": {"split": "contiguous"},
    "split-forward": {"split": "forward"},
    "split-group": {"group": "site"},
    "split-partly-labelled": {"group": "site"},
}


def main():
    DIRECTORY.mkdir(exist_ok=True)
    for name, (make_tables, method, params) in CASES.items():
        if (path := DIRECTORY / f"{name}.lwrdg").exists():
            continue
        table, new = make_tables()
        model = fit_model(table, TARGETS, method, params=params, n_jobs=1, **OPTIONS.get(name, {}))
        new.join(model.predict(new, LEVEL)).to_csv(path.with_suffix(".csv"), index=False, lineterminator="\n")
        save_model(model, path)


if __name__ == "__main__":
    main()
