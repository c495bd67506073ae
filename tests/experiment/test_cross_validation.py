import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lwrdg_cli.experiment.cross_validation import Evaluation


def test_make_folds_slices_java_shuffle_with_longer_folds_first():
    assert [fold.test.tolist() for fold in Evaluation(folds=3).make_folds(10)] == [
        [6, 9, 7, 8],
        [4, 2, 0],
        [3, 1, 5],
    ]


def test_make_folds_keeps_shuffled_training_order():
    training, test = Evaluation(folds=3).make_folds(10)[1]
    assert (training.tolist(), test.tolist()) == ([6, 9, 7, 8, 3, 1, 5], [4, 2, 0])


def test_contiguous_folds_keep_file_order():
    assert [fold.test.tolist() for fold in Evaluation(folds=2, shuffle=False).make_folds(5)] == [
        [0, 1, 2],
        [3, 4],
    ]


def test_contiguous_holdout_tests_last_rows():
    training, test = Evaluation(holdout=0.4, shuffle=False).make_folds(10)[0]
    assert (training.tolist(), test.tolist()) == ([0, 1, 2, 3, 4, 5], [6, 7, 8, 9])


@pytest.mark.parametrize("folds", ["leave-one-out", 7, 10])
def test_make_folds_caps_fold_count_at_leave_one_out(folds):
    assert Evaluation(folds=folds).make_folds(7).sizes == [(6, 1)] * 7


@given(
    rows=st.integers(2, 60),
    kind=st.fixed_dictionaries({"folds": st.integers(2, 70)})
    | st.fixed_dictionaries({"holdout": st.floats(0.001, 0.999)}),
    seed=st.integers(0, 99),
)
def test_make_folds_partitions_rows_and_tests_each_once(rows, kind, seed):
    evaluation = Evaluation(**kind, seed=seed)
    tested = [fold.test for fold in evaluation.make_folds(rows)]
    for fold, expected in enumerate(tested):
        training, test = evaluation.make_folds(rows)[fold]
        assert len(training) and len(test) and np.array_equal(test, expected)
        assert sorted([*training, *test]) == list(range(rows))
    assert len(set(np.concatenate(tested))) == (rows if "folds" in kind else len(tested[0]))
