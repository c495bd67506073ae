"""An ablation of `auto`: the aRRMSE without each component, over the aRRMSE with it.

    python -m benchmarks.auto_ablation [NAME | FILE:TARGET,TARGET]...

The folds' seed is not the paper's. Base learners are fitted once per fold, and only the stacking is repeated.
The last variant instead adds the base learners of `local-auto`.
"""

import sys
from collections.abc import Iterator
from copy import copy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

from lwrdg_cli.datasets import ColumnOptions, load_dataset, read_dataset
from lwrdg_cli.engine.arrays import Floats
from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.metrics import compute_mean_rrmse, sum_squared_errors
from lwrdg_cli.models.auto import AutoRegressor, estimator
from lwrdg_cli.models.auto.local_learners import select_local_learners
from lwrdg_cli.models.auto.stacking import (
    OutOfFoldPredictions,
    compute_least_squares_weights,
    compute_shrinkage_factor,
    compute_stacking_weights,
)
from lwrdg_cli.splitters import Fold

DEVELOPMENT_DATASETS = ("andro", "edm", "enb", "oes97", "rf1", "scm20d", "scpf", "sf2", "wq")
EVALUATION = Evaluation(folds=5, seed=3)


def iter_variant_weights(
    model: AutoRegressor, out_of_fold: OutOfFoldPredictions
) -> Iterator[tuple[str, Floats]]:
    """Yield each variant's label and stacking weights."""
    names = np.array(model.ensemble_.names)
    for excluded_name in [*names, *model.members_["dropped"]]:
        is_included = names != excluded_name
        subset = out_of_fold._replace(predictions=out_of_fold.predictions[is_included], fallback_weights=None)
        weights = np.zeros_like(model.weights_)
        weights[is_included] = compute_stacking_weights(subset)
        yield f"no {excluded_name}", weights
    yield (
        "no shrinkage to the fallback",
        compute_stacking_weights(out_of_fold._replace(fallback_weights=None)),
    )
    yield "no shrinkage", compute_least_squares_weights(out_of_fold)
    unpooled = compute_least_squares_weights(out_of_fold, pooling_prior_rows=0)
    yield "no pooling of targets", unpooled * compute_shrinkage_factor(unpooled, out_of_fold)
    yield "equal weights", np.full_like(model.weights_, 1 / len(names))


def compute_fold_errors(X: pd.DataFrame, Y: pd.DataFrame, fold: Fold) -> dict[str, Floats]:
    """Return the sums of squared errors [target] of each variant and of the training mean."""
    training_rows, queries = (X.iloc[fold.train], Y.iloc[fold.train]), X.iloc[fold.test]
    with patch.object(estimator, "compute_stacking_weights", wraps=compute_stacking_weights) as spy:
        model = AutoRegressor(EVALUATION.seed, n_jobs=1).fit(*training_rows, time=False)
    predictions = {"auto": model.predict(queries), "mean": Y.iloc[fold.train].mean().to_numpy()}
    variant = copy(model)
    for label, weights in iter_variant_weights(model, *spy.call_args.args):
        variant.weights_ = weights
        predictions[label] = variant.predict(queries)
    model.ensemble_ = model.ensemble_._replace(novelty_detector=None)
    predictions["no extrapolation weights"] = model.predict(queries)
    with patch.object(estimator, "select_spectrum_learners", select_local_learners):
        predictions["with local-auto's learners"] = model.fit(*training_rows, time=False).predict(queries)
    return {
        label: sum_squared_errors(Y.iloc[fold.test].to_numpy(), values)
        for label, values in predictions.items()
    }


def score_variants(X: pd.DataFrame, Y: pd.DataFrame) -> dict[str, float]:
    """Return each variant's pooled aRRMSE."""
    fold_errors = [compute_fold_errors(X, Y, fold) for fold in EVALUATION.make_folds(len(X))]
    totals = {label: np.sum([errors[label] for errors in fold_errors], axis=0) for label in fold_errors[0]}
    baseline = totals.pop("mean")
    return {label: compute_mean_rrmse(total, baseline) for label, total in totals.items()}


def load_table(argument: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the inputs and targets for a command-line argument."""
    path, _, targets = argument.rpartition(":")
    if not path:
        return load_dataset(argument)
    dataset = read_dataset(Path(path), ColumnOptions(targets.split(",")))
    return dataset.inputs, dataset.targets


def main() -> None:
    """Print the ablation table."""
    scores = {
        Path(argument.rsplit(":", 1)[0]).stem: score_variants(*load_table(argument))
        for argument in sys.argv[1:] or DEVELOPMENT_DATASETS
    }
    table = pd.DataFrame(scores)
    table.iloc[1:] /= table.iloc[0]
    table["geometric mean"] = np.exp(np.log(table).mean(axis=1))
    print(f"Pooled aRRMSE; below auto's row, ratios to it\n{table.to_string(float_format='%.3f')}")


if __name__ == "__main__":
    main()
