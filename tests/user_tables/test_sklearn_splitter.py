import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.linear_model import Ridge
from sklearn.model_selection import BaseCrossValidator, GridSearchCV, cross_validate

from lwrdg_cli.experiment.sklearn_splitter import CrossValidation

X = np.random.default_rng(0).normal(size=(60, 2))
GROUPS = np.arange(60) // 3


@pytest.mark.parametrize("split", ["random", "contiguous", "time", "group"])
@pytest.mark.parametrize("size", [{}, {"folds": 3}, {"holdout": 0.2}])
def test_get_n_splits_matches_split(split, size):
    splitter = CrossValidation(split=split, **size)
    assert isinstance(splitter, BaseCrossValidator)
    fold_count = len(list(splitter.split(X, groups=GROUPS)))
    assert splitter.get_n_splits() == splitter.get_n_splits(X, groups=GROUPS) == fold_count


def test_get_n_splits_requires_data_for_leave_one_out():
    assert CrossValidation("leave-one-out").get_n_splits(X) == 60
    with pytest.raises(ValueError, match="X is None"):
        CrossValidation("leave-one-out").get_n_splits()


@pytest.mark.parametrize("split", ["time", "group"])
def test_split_receives_groups_under_metadata_routing(split):
    splitter = CrossValidation(4, split=split)
    with config_context(enable_metadata_routing=True):
        result = cross_validate(
            Ridge(), X, X[:, 0], cv=splitter, params={"groups": GROUPS}, return_indices=True
        )
        assert (
            GridSearchCV(Ridge(), {"alpha": [1]}, cv=splitter).fit(X, X[:, 0], groups=GROUPS).n_splits_ == 4
        )
    for train, test in zip(result["indices"]["train"], result["indices"]["test"], strict=True):
        assert set(GROUPS[train]).isdisjoint(GROUPS[test])


@pytest.mark.parametrize(
    ("groups", "message"), [(None, "groups is None"), (GROUPS[:9], "groups has 9 values")]
)
def test_split_rejects_missing_groups(groups, message):
    with pytest.raises(ValueError, match=message):
        CrossValidation(split="group").split(X, groups=groups)


@pytest.mark.parametrize("date_format", ["%d.%m.%Y", "%b %d, %Y"])
def test_split_orders_text_dates_chronologically(date_format):
    dates = pd.date_range("2020-01-01", periods=60, freq="9D")
    for train, test in CrossValidation(split="time").split(X, groups=dates.strftime(date_format)):
        assert dates[train].max() < dates[test].min()


def test_split_rejects_times_that_are_not_dates():
    with pytest.raises(ValueError, match="spring"):
        CrossValidation(split="time").split(X, groups=["spring", "autumn"] * 30)
