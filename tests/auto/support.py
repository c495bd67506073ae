"""Synthetic regression problems for the tests of `auto`'s base learners."""

import numpy as np

from lwrdg_cli.models.auto.problem import RegressionProblem
from lwrdg_cli.splitters import ContiguousSplitter, GroupSplitter, PreshuffledSplitter, TimeSeriesSplitter

CLUSTER_IDS = np.random.default_rng(0).integers(12, size=40)
DEPENDENT_SPLITTERS = [
    ContiguousSplitter.from_row_count(40),
    GroupSplitter.from_groups(CLUSTER_IDS, seed=1),
    TimeSeriesSplitter.from_times(CLUSTER_IDS),
]


def standardise_columns(table):
    return (table - table.mean(axis=0)) / table.std(axis=0)


def make_problem(inputs, targets):
    target_origins = -targets.mean(axis=0) / targets.std(axis=0)
    splitter = PreshuffledSplitter.from_row_count(len(inputs))
    return RegressionProblem(inputs, standardise_columns(targets), target_origins, splitter, seed=1)


def make_sine_problem(row_count, input_count=3):
    """Return a problem whose two targets are noisy sines of the first input."""
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(row_count, input_count))
    noise = generator.normal(scale=0.1, size=(row_count, 2))
    return make_problem(inputs, np.sin(inputs[:, :1] * [1, 2]) + noise)
