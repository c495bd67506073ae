from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from lwrdg_cli import LeastSquares, LWRDGRegressor
from lwrdg_cli.errors import UserError
from lwrdg_cli.methods.factory import fit_predict
from lwrdg_cli.methods.spec import NAMED_METHODS
from lwrdg_cli.models.encoding import NumericEncoder, TableEncoder
from tests.models.tables import make_continuous_table


def fit_encoder(table):
    encoder = TableEncoder()
    encoder.fit_transform(table)
    return encoder


@pytest.mark.parametrize("query_dtype", ["category", "string", object])
@pytest.mark.parametrize("dtype", ["category", "string", object])
def test_table_encoder_matches_categories_across_dtypes(dtype, query_dtype):
    encoder = fit_encoder(pd.DataFrame({"kind": ["b", "c", None]}, dtype=dtype))
    queries = pd.DataFrame({"kind": ["c", "a", None, "b"]}, dtype=query_dtype)
    assert encoder.category_counts.tolist() == [2]
    assert_array_equal(encoder.transform(queries)[:, 0], [1, 2, nan, 0])


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "boolean", object])
def test_table_encoder_treats_nullable_numbers_as_numeric(dtype):
    table = pd.DataFrame({"x": pd.Series([1, pd.NA, 0], dtype=dtype), "y": 2})
    encoder = fit_encoder(table)
    assert encoder.category_counts.tolist() == [0, 0]
    assert_array_equal(encoder.transform(table)[:, 0], [1, nan, 0])


@pytest.mark.parametrize(
    ("column", "message"), [(pd.to_timedelta(["1h"]), "'x' holds durations"), ([np.inf], "infinity")]
)
def test_table_encoder_rejects_durations_and_infinity(column, message):
    table = pd.DataFrame({"x": column, "kind": "a"})
    with pytest.raises(ValueError, match=message):
        TableEncoder().fit_transform(table)


def test_numeric_encoder_imputes_from_training_rows():
    training = np.array([[1, 0, nan], [3, 2, nan], [nan, 2, nan], [2, nan, nan]])
    queries = np.array([[nan, 2, 5], [100, 1, nan], [7, nan, nan]])
    category_counts = np.array([0, 3, 0])
    expected = [[2, 0, 1, 5], [100, 1 / 3, 2 / 3, 0], [7, 1 / 3, 2 / 3, 0]]
    assert_allclose(NumericEncoder(training, category_counts).transform(queries), expected)
    assert_array_equal(
        NumericEncoder(training, category_counts, keep_missing=True).transform(queries)[0], [nan, 0, 1, 5]
    )


def test_numeric_encoder_rejects_too_many_one_hot_cells():
    with pytest.raises(UserError, match="20,000 categories"):
        NumericEncoder(np.arange(20_000.0)[:, None], np.array([20_000]))


@pytest.mark.parametrize(
    ("training_codes", "query_codes"),
    [
        (["101", "7", "x"], [7, 101, 8]),
        (["101", "7", "x"], [7.0, 101.0, 8.0]),
        ([7, 101, 300], ["101", "7", "x"]),
    ],
)
def test_table_encoder_matches_code_as_text_and_number(training_codes, query_codes):
    encoder = fit_encoder(pd.DataFrame({"code": training_codes}, dtype="category"))
    assert encoder.transform(pd.DataFrame({"code": query_codes}))[:, 0].tolist() == [1, 0, 3]


def make_date_table(start, periods, freq, **options):
    return pd.DataFrame({"when": pd.date_range(start, periods=periods, freq=freq, **options)})


@pytest.mark.parametrize(
    ("table", "cycles"),
    [
        (make_date_table("2024-01-01", 20, "h"), set()),
        (make_date_table("2024-01-01", 100, "h"), {"hour"}),
        (make_date_table("2024-01-01", 90, "D"), {"weekday", "weekend"}),
        (
            make_date_table("2024-01-01", 90, "24h", tz="Europe/Paris") + pd.Timedelta("9h"),
            {"weekday", "weekend"},
        ),
        (make_date_table("2024-01-01", 12, "MS"), {"season"}),
        (make_date_table("2024-01-01", 38, "W"), set()),
        (make_date_table("2024-01-01", 40, "W"), {"season"}),
        (make_date_table("2024-01-01", 60, "W"), {"season"}),
        (make_date_table("1980-01-01", 40, "YS"), set()),
        (make_date_table("1980-12-31", 40, "YE"), set()),
        (make_date_table("2024-01-01", 2000, "5h"), {"hour", "weekday", "weekend", "season"}),
        (make_date_table("2024-01-01", 1, "D"), set()),
    ],
)
def test_date_encoder_selects_cycles_covered_by_training_rows(table, cycles):
    encoder = fit_encoder(table)
    assert {feature.split()[0] for feature in encoder.date_encoders[0].category_counts} == {"trend", *cycles}
    assert encoder.transform(table).shape == (len(table), len(encoder.category_counts))


def test_date_encoder_uses_training_time_zone():
    encoder = fit_encoder(make_date_table("2024-01-01", 500, "h", tz="Asia/Tokyo").assign(kind="a"))
    friday_in_london = pd.DataFrame({"when": pd.to_datetime(["2024-01-05 21:00Z", None]), "kind": "a"})
    saturday, unknown = encoder.transform(friday_in_london)
    assert encoder.category_counts.tolist() == [0, 0, 0, 0, 7, 0, 1]
    assert_allclose(saturday, [5.25, 6, 1, 0, 5, 1, 0], atol=1e-12)
    assert np.isnan(unknown[:-1]).all()


def test_date_encoder_is_independent_of_container():
    table = make_date_table("2024-01-01", 30, "D").assign(kind=["a", "b", None] * 10, x=1.5)
    expected = TableEncoder().fit_transform(table)
    for other in (pl.from_pandas(table), table.assign(when=table.when.dt.date)):
        assert_array_equal(TableEncoder().fit_transform(other), expected)
    assert_array_equal(fit_encoder(table).transform(table.astype({"when": str})), expected)


@pytest.mark.parametrize("dtype", ["str", "string", "category", object])
@pytest.mark.parametrize("query_values", [["new", None], [1.5, nan]])
def test_predict_ignores_text_column_that_is_empty_in_training(dtype, query_values):
    training = pd.DataFrame({"x": np.arange(6.0), "note": pd.Series([None] * 6, dtype=dtype)})
    model = LeastSquares().fit(training, 2 * training.x)
    assert_allclose(model.predict(pd.DataFrame({"x": [1.0, 7.0], "note": query_values})), [2, 14])


@pytest.mark.parametrize("magnitude", [1, -1e-9, 1e9])
def test_table_encoder_makes_rounding_error_constant(magnitude):
    column = magnitude * np.array([[1], [0.9999999999999999], [1.0000000000000004], [nan]])
    encoder = TableEncoder()
    encoded = encoder.fit_transform(column)[:, 0]
    assert encoded[0] == encoded[1] == encoded[2]
    assert np.isnan(encoded[3])
    queries = magnitude * np.array([[1.0000000000000007], [2]])
    assert_array_equal(encoder.transform(queries)[:, 0], [encoded[0], 2 * magnitude])


@pytest.mark.parametrize("values", [[1e-300, 2e-300], [0, 1e-17], [1.7e15, 1.7e15 + 1000], [-1e308, 1e308]])
def test_table_encoder_keeps_small_real_variation(values):
    assert TableEncoder().fit_transform(np.array(values)[:, None])[:, 0].tolist() == values


@pytest.mark.parametrize(
    "value", ["10.02.2020", "2020-02-10", "10 Feb 2020", "20200210", 20200210, 20200210.0, date(2020, 2, 10)]
)
def test_predict_parses_dates_after_fit_on_datetimes(value):
    model = LeastSquares().fit(make_date_table("2020-01-01", 60, "D"), np.arange(60))
    assert_allclose(model.predict(pd.DataFrame({"when": [value]})), [40])


@pytest.mark.parametrize("value", ["10/02/2020", "soon", 43871, 1.5])
def test_predict_rejects_ambiguous_or_invalid_date(value):
    model = LeastSquares().fit(make_date_table("2020-01-01", 60, "D"), np.arange(60))
    with pytest.raises(UserError, match=rf"column 'when' holds '{value}'.*pandas.to_datetime"):
        model.predict(pd.DataFrame({"when": [value]}))


def test_date_encoder_converts_text_with_offset_to_training_time_zone():
    table = make_date_table("2024-01-01", 2000, "5h", tz="Europe/Paris")
    encoder = fit_encoder(table)
    in_utc = pd.DataFrame({"when": table.when.dt.tz_convert("UTC").astype(str)})
    assert_array_equal(encoder.transform(in_utc), encoder.transform(table))


@pytest.mark.parametrize("pattern", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y"])
def test_fit_treats_text_dates_as_datetimes(pattern):
    """The encoded inputs and the inner folds are the same, whether `time` is passed or detected."""
    table = make_date_table("2020-01-01", 60, "D")
    as_text = pd.DataFrame({"when": table.when.dt.strftime(pattern)})
    y = np.sin(np.arange(60) / 9)
    expected = LWRDGRegressor("mean", k=[2, 9]).fit(table, y)
    for time in (None, as_text.when):
        model = LWRDGRegressor("mean", k=[2, 9]).fit(as_text, y, time=time)
        assert model.validation_ == expected.validation_
        assert_array_equal(model.predict(as_text[1:2]), expected.predict(table[1:2]))


@pytest.mark.parametrize("labels", [["3.10.13", "3.11.2", "3.9.1"], ["10-20-10", "5-10-5"], ["May", "June"]])
def test_table_encoder_keeps_date_like_labels_nominal(labels):
    assert fit_encoder(pd.DataFrame({"label": labels * 5})).category_counts.tolist() == [len(labels)]


def predict_named_method(name, X, Y, queries):
    method = NAMED_METHODS[name]
    if method.grows_trees:
        method = method.model_copy(update={"trees": 5})
    elif name in ("extra-trees", "random-forest"):
        method = method.apply_values({"n_estimators": 10})
    return fit_predict([method], X, Y, queries, seed=1, n_jobs=1)[0].values


@pytest.mark.parametrize(
    "name", [name for name in NAMED_METHODS if not name.startswith(("lwrdg", "bwr"))] + ["lwrdg-erc-linear"]
)
def test_named_method_is_invariant_to_input_unit(name):
    X, Y, queries = make_continuous_table(1, 80, 2)
    factors = np.array([1e-9, 1e9, 1, 1e-30])
    expected = predict_named_method(name, X, Y, queries)
    assert_allclose(predict_named_method(name, X * factors, Y, queries * factors), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["knn", "least-squares", "global-st", "extra-trees", "gradient-boosting"])
def test_named_method_ignores_rounding_error(name):
    X, Y, queries = make_continuous_table(1, 80, 2)
    exact = [np.column_stack([table, np.ones(len(table))]) for table in (X, queries)]
    rounded = [np.column_stack([table, (table[:, 0] + 1) - table[:, 0]]) for table in (X, queries)]
    assert np.ptp(rounded[0][:, -1]) > 0
    assert_allclose(
        predict_named_method(name, rounded[0], Y, rounded[1]),
        predict_named_method(name, exact[0], Y, exact[1]),
    )
