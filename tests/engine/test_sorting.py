import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lwrdg_cli.engine.jit import jit_entry_point
from lwrdg_cli.engine.simd import VECTOR_WIDTH
from lwrdg_cli.engine.sorting import argsort_stable, count_padded_rows, pad_rows, sort_rows


@jit_entry_point
def sort_lanes(keys, count):
    pad_rows(keys, count)
    sort_rows(keys, count)


@jit_entry_point
def run_argsort(values):
    return argsort_stable(values)


def test_sort_rows_sorts_every_lane_at_any_row_count():
    random = np.random.default_rng(0)
    for count in [*range(1, 300), 511, 512, 513, 1000, 4096, 4097, 9000, 40_000]:
        keys = random.integers(
            -(2**31), 2**31 - 1, (count_padded_rows.py_func(count), VECTOR_WIDTH), dtype=np.int32
        )
        expected = np.sort(keys[:count], axis=0)
        sort_lanes(keys.ravel(), count)
        assert_array_equal(keys[:count], expected)


@pytest.mark.parametrize("size", [1, 2, 15, 16, 17, 100, 128, 129, 1000])
def test_argsort_is_stable_and_puts_missing_values_last(size):
    random = np.random.default_rng(size)
    edge_values = [-np.inf, -1.5, -0.0, 0.0, 5e-324, 1.0, np.nextafter(1, 2), 1e308, np.nan, -np.nan]
    for values in (
        random.choice(edge_values, size),
        random.normal(size=size),
        random.integers(3, size=size) / 1,
    ):
        assert_array_equal(run_argsort(values), np.argsort(values, kind="stable"))
