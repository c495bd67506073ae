"""Each rule of the split selection, on a table where it applies and on an ordinary one where it must not."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from lwrdg_cli import LWRDGRegressor, load_dataset
from lwrdg_cli.datasets import Dataset
from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.models import dependence
from lwrdg_cli.models.split_selection import Rows, select_splitter
from lwrdg_cli.splitters import GroupSplitter
from tests.user_tables.test_cross_validation import make_noise, make_random_walks
from tests.user_tables.test_evaluate import SAMPLES

STUDENTS = pd.read_csv(SAMPLES / "group_student.csv")
MICE = pd.read_csv(SAMPLES / "group_mouse.csv")
WALKS = make_random_walks().drop(columns="date")


def select_split(table, new_table=None, **options):
    new_rows = None if new_table is None else Rows(new_table.drop(columns="y"))
    return select_splitter(
        Rows(table.drop(columns="y")), table[["y"]].to_numpy(), 1, new_rows=new_rows, **options
    )


def describe_split(table, new_table=None, **options):
    splitter = select_split(table, new_table, **options).splitter
    return f"{splitter.name} {splitter.column}".strip()


def make_independent_rows(row_count=300):
    table = make_noise(row_count, "abcy")
    return table.assign(y=table.a**3 + 2 * table.b + 0.3 * table.y)


def make_panel():
    """Make 20 firms over 15 years, with an intercept for each firm and a common trend."""
    table = make_noise(300, "ay").assign(firm=np.arange(300) // 15, year=np.arange(300) % 15 + 2000)
    return table.assign(y=0.2 * table.y + make_noise(20).a.to_numpy()[table.firm] + 0.2 * table.year)


@pytest.mark.parametrize("column", ["a", "b", "y"])
@pytest.mark.parametrize("ascending", [True, False])
def test_select_splitter_keeps_random_folds_for_sorted_rows(column, ascending):
    assert describe_split(make_independent_rows().sort_values(column, ascending=ascending)) == "random"


@pytest.mark.parametrize("effect", [np.square, np.sqrt, lambda values: np.sin(values / 3)])
def test_select_splitter_keeps_random_folds_for_integer_quantity(effect):
    table = make_noise(240, "ay").assign(dose=np.random.default_rng(0).permutation(240) % 24)
    assert describe_split(table.assign(y=effect(table.dose) + 0.01 * table.y)) == "random"


def test_select_splitter_keeps_random_folds_for_unbalanced_category():
    codes = np.minimum(np.random.default_rng(0).geometric(0.25, 400), 10)
    table = make_noise(400, "ay").assign(role=pd.Categorical(codes))
    assert describe_split(table.assign(y=table.y + 2 * np.cos(2 * codes))) == "random"


def test_select_splitter_ignores_unsorted_date_without_serial_dependence():
    table = make_independent_rows()
    dates = pd.Series(pd.date_range("1960-01-01", periods=300, freq="40D"))
    assert describe_split(table.assign(born=dates.sample(frac=1, random_state=0).to_numpy())) == "random"
    assert describe_split(table.assign(observed=dates)) == "time observed"


def test_select_splitter_prefers_groups_to_file_order_and_coarser_groups():
    table = STUDENTS.sort_values("student")
    assert describe_split(table.assign(school="school " + table.student.str[-1])) == "group student"


def test_select_splitter_detects_few_consecutive_subjects_with_shared_residual():
    table = make_noise(180, "ay").assign(subject=np.arange(180) // 10)
    table["y"] += make_noise(18, seed=1).a.to_numpy()[table.subject]
    assert describe_split(table) == "group subject"
    assert describe_split(table.assign(y=make_noise(180, seed=2).a)) == "random"


def test_select_splitter_splits_forward_if_only_residuals_drift():
    table = make_noise(300, "aby")
    table["y"] = 3 * table.a + 0.3 * table.y.cumsum()
    assert describe_split(table) == describe_split(table[:240], table[240:]) == "forward"
    assert select_split(table[:240]).novelty.rule.find_novel_rows(table[240:]).all()
    assert describe_split(table.sample(frac=1, random_state=0)) == "random"


def test_select_splitter_keeps_random_folds_for_rows_sorted_by_category_and_size():
    table = make_noise(200, "aby").assign(kind=pd.Categorical(np.arange(200) % 4))
    table["y"] = 2 * table.a + table.kind.cat.codes + 0.2 * table.y
    assert describe_split(table.sort_values(["kind", "a"])) == "random"


def test_select_splitter_detects_series_with_monotonic_target():
    table = WALKS.assign(y=WALKS.y.abs().cumsum())
    assert describe_split(table) == "forward"


@pytest.mark.parametrize("table", [STUDENTS, MICE, WALKS], ids=["students", "mice", "walks"])
def test_select_splitter_is_invariant_to_units_names_and_missing_targets(table):
    expected = select_split(table).splitter.cache_key
    floats = table.select_dtypes(float)
    rescaled = table.assign(**floats * 1e-90).rename(columns=lambda name: name if name == "y" else name[::-1])
    assert select_split(rescaled).splitter.cache_key == expected != "shuffled"
    assert select_split(table.assign(y=table.y.where(table.index % 3 > 0))).splitter.cache_key == expected


def test_select_splitter_finds_small_groups_in_large_table():
    subjects = np.random.default_rng(0).permutation(20_000) // 4
    table = make_noise(20_000, "ay").assign(subject=subjects)
    assert (
        describe_split(table.assign(y=0.5 * table.y + make_noise(5000).a.to_numpy()[subjects]))
        == "group subject"
    )


@pytest.mark.parametrize("row_count", [2, 3, 13, 40])
def test_select_splitter_handles_degenerate_columns(row_count):
    table = make_noise(row_count, "ay").assign(
        empty=np.nan, constant=1.0, label=pd.Categorical([None] * row_count)
    )
    for variant in (table, table.assign(y=1.0), table[["empty", "y"]]):
        assert describe_split(variant) == describe_split(variant, variant) == "random"


def test_select_splitter_obeys_stated_split():
    assert (
        describe_split(STUDENTS, split="random") == describe_split(STUDENTS, MICE, split="random") == "random"
    )
    assert describe_split(STUDENTS, split="group") == "group student"


def test_select_splitter_matches_position_of_new_rows():
    panel = make_panel()
    is_sampled = np.random.default_rng(0).random(300) < 0.25
    assert describe_split(panel[panel.firm < 15], panel[panel.firm >= 15]) == "group firm"
    assert describe_split(panel[panel.year < 2012], panel[panel.year >= 2012]) == "time year"
    assert describe_split(panel[~is_sampled], panel[is_sampled]) == "random"
    assert describe_split(WALKS[:300], WALKS[300:]) == "forward"
    assert describe_split(WALKS[WALKS.index % 7 > 0], WALKS[::7]) == "random"


def test_select_splitter_keeps_random_folds_for_one_distant_new_row():
    table = make_independent_rows().sort_values("a")
    assert describe_split(table, table[:1].assign(b=4.0, c=4.0)) == "random"


def test_group_folds_exclude_unlabelled_rows():
    labels = pd.read_csv(SAMPLES / "group_partly_missing.csv").patient_id
    splitter = GroupSplitter.from_groups(labels, seed=1)
    assert splitter.block_count == labels.nunique()
    for test_slice in splitter.get_test_slices(10):
        fold = splitter.make_fold(test_slice)
        assert sorted([*fold.train, *fold.test]) == np.flatnonzero(labels.notna()).tolist()
        assert set(labels[fold.train]).isdisjoint(labels[fold.test])
        assert splitter.count_training_rows(test_slice) == len(fold.train)
    assert len(splitter.select_rows(np.arange(50)).split_folds(100)) == labels[:50].nunique()


def test_stated_split_runs_no_probe(monkeypatch):
    monkeypatch.setattr(dependence, "standardise_targets", None)
    dataset = Dataset(STUDENTS.drop(columns="y"), STUDENTS[["y"]], np.arange(len(STUDENTS)))
    assert Evaluation(split="forward").make_folds(dataset).protocol == "5-folds-forward"


@pytest.mark.parametrize("table", [STUDENTS, MICE], ids=["text labels", "integer labels"])
def test_estimator_tunes_for_detected_groups_and_keeps_predictions_of_seen_groups(table):
    group = table.iloc[:, 0]
    is_unseen = group.isin(group.unique()[:5])
    X, y = table[~is_unseen].drop(columns="y"), table.y[~is_unseen]
    queries = table.drop(columns="y")
    estimator = LWRDGRegressor("mean", weighting="uniform", k=[1, 150])
    detected, stated, independent = (
        clone(estimator).fit(X, y, **options)
        for options in ({}, {"groups": group[~is_unseen]}, {"time": False})
    )
    assert (detected.k_, stated.k_, independent.k_) == (150, 150, 1)
    expected = np.where(is_unseen, stated.predict(queries), independent.predict(queries))
    np.testing.assert_array_equal(detected.predict(queries), expected)
    assert not hasattr(detected.fit(X, y, time=False), "novelty_rule_")


@pytest.mark.usefixtures("data_dir")
def test_estimator_keeps_inner_folds_of_catalogued_dataset():
    X, Y = load_dataset("andro")
    estimator = LWRDGRegressor("mean", k=[1, 5])
    assert not hasattr(estimator.fit(X[:48], Y[:48]), "novelty_rule_")
    assert hasattr(estimator.fit(X.to_numpy(), Y), "novelty_rule_")
