"""Seeded synthetic tables, as (training inputs, training targets, queries)."""

import numpy as np
import pandas as pd

from lwrdg_cli.models.base import encode_training


def make_continuous_table(seed, row_count=60, target_count=3, query_count=8):
    random = np.random.default_rng(seed)
    X = random.normal(size=(row_count + query_count, 4))
    Y = np.sin(X) @ random.normal(size=(4, target_count)) + 0.3 * random.normal(size=(len(X), target_count))
    return X[:row_count], Y[:row_count], X[row_count:]


def make_mixed_type_table(seed, row_count=45, target_count=3, query_count=5):
    """Make a table with nominal, missing, constant and duplicate data, and an unseen category in a query."""
    random = np.random.default_rng(seed)
    size = row_count + query_count
    smooth, steps, kinds = random.normal(size=size), random.integers(0, 4, size), random.integers(0, 3, size)
    signal = np.column_stack([smooth, steps, kinds == 1]) @ random.normal(size=(3, target_count))
    Y = signal + 0.5 * random.normal(size=(size, target_count))
    if seed % 2:
        Y = Y.round()  # integers cause ties
    X = pd.DataFrame(
        {
            "smooth": smooth,
            "steps": steps.astype(float),
            "kind": pd.Categorical.from_codes(kinds, ["a", "b", "c", "declared only"]),
            "constant": 7.0,
            "noise": random.uniform(size=size),
            "side": random.choice(["left", "right"], size),
        }
    )
    X = X.mask(random.uniform(size=X.shape) < random.choice([0, 0.1, 0.3], X.shape[1]))
    X["copy"] = X["smooth"]
    rows = np.arange(size)
    rows[random.integers(0, size, size // 4)] = random.integers(0, size, size // 4)
    X = X.iloc[rows].reset_index(drop=True)
    Y[::2] = Y[rows][::2]  # half of the repeated inputs repeat their targets too
    X.loc[size - 1, "side"] = "new"
    return X[:row_count], pd.DataFrame(Y[:row_count]).add_prefix("y"), X[row_count:]


def encode_table(X, Y, queries):
    """Return the reference implementation's arguments: inputs, category counts, targets and queries."""
    encoder, training = encode_training(X, Y)
    return *training, encoder.transform(queries)
