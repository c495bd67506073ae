"""Sorting in compiled code: SIMD sorting networks with one column per lane, and a stable argsort.

A sorting network is a fixed sequence of compare-exchange operations, so it is branch-free and identical for
all lanes. One network sorts a run of up to 32 rows; bitonic merges then join the runs. The comparators are
ordered depth first, so that the rows in use stay in registers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from lwrdg_cli.engine.arrays import Floats, Ints, Ints32
from lwrdg_cli.engine.jit import jit_inline, jit_internal
from lwrdg_cli.engine.simd import (
    INT_VECTOR,
    VECTOR_WIDTH,
    IREmitter,
    broadcast_scalar,
    count_true,
    define_operation,
    load_vector,
    make_tail_mask,
    store_vector,
)

MAX_KEY = np.iinfo(np.int32).max
_SIGN_BIT = np.iinfo(np.int64).min
_RUN_LENGTH = 32
_MAX_RANK_SORT_SIZE = 128  # up to this size, counting the smaller values is faster than a radix sort

Comparators = Iterator[tuple[int, int]]


def _generate_odd_even_sort(rows: range) -> Comparators:
    """Yield the comparators of Batcher's odd-even merge sort. The number of rows must be a power of two."""
    if len(rows) > 1:
        yield from _generate_odd_even_sort(rows[: len(rows) // 2])
        yield from _generate_odd_even_sort(rows[len(rows) // 2 :])
        yield from _generate_odd_even_merge(rows)


def _generate_odd_even_merge(rows: range) -> Comparators:
    if len(rows) == 2:
        yield rows[0], rows[1]
    else:
        yield from _generate_odd_even_merge(rows[::2])
        yield from _generate_odd_even_merge(rows[1::2])
        yield from zip(rows[1:-1:2], rows[2::2], strict=True)


def _generate_bitonic_merge(rows: range) -> Comparators:
    """Yield the comparators of a bitonic merge."""
    if len(rows) > 1:
        lower, upper = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        yield from zip(lower, upper, strict=True)
        yield from _generate_bitonic_merge(lower)
        yield from _generate_bitonic_merge(upper)


def _emit_comparators(emitter: IREmitter, keys: Any, rows: list[Any], pairs: list[tuple[int, int]]) -> Any:
    """Emit the compare-exchanges, loading each row at its first use and storing it after its last."""
    last_use = {row: position for position, pair in enumerate(pairs) for row in pair}
    registers: dict[int, Any] = {}
    for position, pair in enumerate(pairs):
        for row in pair:
            if row not in registers:
                registers[row] = emitter.load_vector(
                    keys, emitter.builder.mul(rows[row], cgutils.intp_t(VECTOR_WIDTH))
                )
        low, high = pair
        registers[low], registers[high] = (
            emitter.call_intrinsic(
                f"llvm.{instruction}.v{VECTOR_WIDTH}i32", INT_VECTOR.ir_type, registers[low], registers[high]
            )
            for instruction in ("smin", "smax")
        )
        for row in pair:
            if last_use[row] == position:
                emitter.store_vector(
                    keys, emitter.builder.mul(rows[row], cgutils.intp_t(VECTOR_WIDTH)), registers[row]
                )
    return emitter.context.get_dummy_value()


def _define_contiguous_network(size: int, network: Comparators) -> Any:
    """Define an operation that applies `network` in place to `size` consecutive rows of `keys`."""
    pairs = [pair for pair in network if max(pair) < size]  # the other rows would be padding

    @define_operation(lambda keys, first: types.none)
    def emit_network(emitter: IREmitter, keys: Any, first: Any) -> Any:
        rows = [emitter.builder.add(first, first.type(row)) for row in range(size)]
        return _emit_comparators(emitter, keys, rows, pairs)

    return emit_network


def _define_strided_network(pairs: list[tuple[int, int]]) -> Any:
    """Define three merge stages on eight strided rows of `keys`."""

    @define_operation(lambda keys, lower_first, upper_first, stride: types.none)
    def emit_network(emitter: IREmitter, keys: Any, lower_first: Any, upper_first: Any, stride: Any) -> Any:
        rows = [
            emitter.builder.add(
                lower_first if row < 4 else upper_first, emitter.builder.mul(stride, stride.type(row))
            )
            for row in range(8)
        ]
        return _emit_comparators(emitter, keys, rows, pairs)

    return emit_network


_sort_4, _sort_6, _sort_8, _sort_12, _sort_16, _sort_20, _sort_24, _sort_32 = (
    _define_contiguous_network(size, _generate_odd_even_sort(range(1 << (size - 1).bit_length())))
    for size in (4, 6, 8, 12, 16, 20, 24, 32)
)
_finish_8, _finish_16, _finish_32 = (
    _define_contiguous_network(size, _generate_bitonic_merge(range(size))) for size in (8, 16, 32)
)
_start_merge = _define_strided_network(
    [
        *((row, 7 - row) for row in range(4)),
        *_generate_bitonic_merge(range(4)),
        *_generate_bitonic_merge(range(4, 8)),
    ]
)
_continue_merge = _define_strided_network(list(_generate_bitonic_merge(range(8))))


@jit_inline
def count_padded_rows(count: int) -> int:
    """Return the number of rows that `keys` needs to sort `count` rows: at least the next power of two."""
    padded_count = _RUN_LENGTH
    while padded_count < count:
        padded_count *= 2
    return max(padded_count, count + 8) if count > _RUN_LENGTH else count + 8


@jit_inline
def pad_rows(keys: Ints32, count: int) -> None:
    """Write padding rows to `keys` after the first `count`. Padding sorts last, so later sorts reuse it."""
    for row in range(count, count_padded_rows(count)):
        store_vector(keys, row * VECTOR_WIDTH, broadcast_scalar(MAX_KEY))


@jit_inline
def sort_rows(keys: Ints32, count: int) -> None:
    """Sort each lane of keys[row, lane] in place over the first `count` rows. Call `pad_rows` first."""
    for first in range(0, count, _RUN_LENGTH):
        _sort_run(keys, first, count - first)
    run_length = _RUN_LENGTH
    while run_length < count:
        for first in range(0, count - run_length, 2 * run_length):
            _merge_runs(keys, first, 2 * run_length, count)
        run_length *= 2


@jit_inline
def _sort_run(keys: Ints32, first: int, size: int) -> None:
    if size <= 4:
        _sort_4(keys, first)
    elif size <= 6:
        _sort_6(keys, first)
    elif size <= 8:
        _sort_8(keys, first)
    elif size <= 12:
        _sort_12(keys, first)
    elif size <= 16:
        _sort_16(keys, first)
    elif size <= 20:
        _sort_20(keys, first)
    elif size <= 24:
        _sort_24(keys, first)
    else:
        _sort_32(keys, first)


@jit_inline
def _merge_runs(keys: Ints32, first: int, size: int, count: int) -> None:
    """Merge the two sorted halves of keys[first : first + size]. Each pass divides the part size by eight."""
    end = min(first + size, count)
    part_size = size >> 3
    for offset in range(part_size):
        _start_merge(keys, first + offset, first + part_size - 1 - offset, part_size)
    while part_size > _RUN_LENGTH:
        stride = part_size >> 3
        start = first
        while start < end:
            for row in range(start, start + stride):
                _continue_merge(keys, row, row, stride)
            start += part_size
        part_size = stride
    while first < end:
        if part_size == 8:
            _finish_8(keys, first)
        elif part_size == 16:
            _finish_16(keys, first)
        else:
            _finish_32(keys, first)
        first += part_size


@jit_internal
def argsort_stable(values: Floats) -> Ints:
    """Return the indices that sort `values`. The sort is stable, and NaN comes last."""
    size = len(values)
    if size > _MAX_RANK_SORT_SIZE:
        return _argsort_radix(values)
    padded, order = np.full(size + VECTOR_WIDTH, np.nan), np.empty(size, np.int64)
    for index in range(size):
        padded[index] = np.inf if np.isnan(values[index]) else values[index]
    for index in range(size):
        rank = 0
        for first in range(0, size, VECTOR_WIDTH):
            others = load_vector(padded, first)
            rank += count_true(
                (others < padded[index]) | (others <= padded[index]) & make_tail_mask(index, first)
            )
        order[rank] = index
    return order


@jit_internal
def _argsort_radix(values: Floats) -> Ints:
    """Argsort by LSD radix sort on bytes. Unlike a merge sort, it has no branch to mispredict."""
    size = len(values)
    order, buffer = np.empty(size, np.int64), np.empty(size, np.int64)
    floats, offsets = np.empty(size), np.zeros((8, 256), np.int64)
    keys = floats.view(np.int64)  # transformed below so that unsigned order equals float order
    for index in range(size):
        order[index] = index
        floats[index] = values[index] + 0.0  # makes -0 equal to 0
        key = -1 if np.isnan(values[index]) else keys[index] ^ (keys[index] >> 63 | _SIGN_BIT)
        keys[index] = key
        for byte in range(8):
            offsets[byte, key >> 8 * byte & 255] += 1
    for byte in range(8):
        if offsets[byte, keys[0] >> 8 * byte & 255] == size:
            continue
        end = size
        for digit in range(255, -1, -1):
            offsets[byte, digit] = end = end - offsets[byte, digit]
        for source_index in order:
            digit = keys[np.uint64(source_index)] >> 8 * byte & 255
            buffer[np.uint64(offsets[byte, digit])] = source_index
            offsets[byte, digit] += 1
        order, buffer = buffer, order
    return order


@jit_internal
def sort_indices(rows: Ints) -> Ints:
    """Return a sorted copy of `rows`."""
    ordered = np.empty(len(rows), np.int64)
    for index, source_index in enumerate(argsort_stable(rows.astype(np.float64))):
        ordered[index] = rows[source_index]
    return ordered
