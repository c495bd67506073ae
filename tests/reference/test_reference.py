"""The reference implementation against MULAN and the first author's build."""

import pytest

from lwrdg_cli.models.base import encode_training, select_training_rows
from tests import reference
from tests.equivalence.runs import (
    compute_standardised_errors,
    load_run_data,
    parametrize_runs,
    read_reference_predictions,
)
from tests.reference.java import JavaRandom, shuffle_indices
from tests.reference.method import draw_chain_orders


def test_generator_matches_java():
    assert shuffle_indices(10, JavaRandom(1)) == [6, 9, 7, 8, 4, 2, 0, 3, 1, 5]
    assert draw_chain_orders(6, 2, seed=1) == [[4, 2, 0, 1, 5, 3], [0, 3, 1, 2, 5, 4]]


@pytest.mark.parametrize("fold", [0, *(pytest.param(fold, marks=pytest.mark.slow) for fold in range(1, 10))])
@parametrize_runs("dataset.str.startswith('one_') or (dataset == 'mixed' and regressor == 'mean')")
def test_reference_matches_external_predictions(run, fold, request):
    X, Y = load_run_data(run, request)
    _, table = encode_training(X, Y)
    training, test = reference.make_folds(len(X))[fold]
    predictions = reference.predict(
        *select_training_rows(table, training),
        table.inputs[test],
        run.regressor,
        run.weighting or None,
        run.kernel,
        int(run.k),
    )
    assert (
        compute_standardised_errors(predictions, read_reference_predictions(run, request)[test], Y).max()
        < 1e-6
    )
