"""Random sampling that reproduces Weka's: `java.util.Random`, shuffles and weighted bootstrap samples.

The generator follows Java's documentation, and so gives exactly MULAN's folds, bags and chains. It is an
array that holds the 48-bit state, which each draw advances in place. A bag is one tree's bootstrap sample,
divided into a growing set and a pruning set.
"""

from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arena import ROWS, Arena, check_capacity
from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.engine.jit import jit_entry_point, jit_inline, jit_internal
from lwrdg_cli.engine.simd import select_where

_MULTIPLIER = 0x5DEECE66D
_INCREMENT = 0xB
_STATE_MASK = (1 << 48) - 1


@jit_entry_point
def create_generator(seed: int) -> Ints:
    """Return the state of `new Random(seed)`."""
    return np.full(1, (seed ^ _MULTIPLIER) & _STATE_MASK, np.int64)


@jit_inline
def _draw_bits(generator: Ints, bits: int) -> int:
    generator[0] = (generator[0] * _MULTIPLIER + _INCREMENT) & _STATE_MASK
    return generator[0] >> (48 - bits)


@jit_inline
def draw_int(generator: Ints) -> int:
    """Draw a signed 32-bit integer, as `nextInt()` does."""
    unsigned = _draw_bits(generator, 32)
    return unsigned - (1 << 32) if unsigned >= 1 << 31 else unsigned


@jit_inline
def draw_bounded_int(generator: Ints, bound: int) -> int:
    """Draw an integer in [0, bound), as `nextInt(bound)` does."""
    bits = _draw_bits(generator, 31)
    if bound & (bound - 1) == 0:
        return (bound * bits) >> 31
    while bits - bits % bound + bound > 1 << 31:  # rejection sampling avoids modulo bias
        bits = _draw_bits(generator, 31)
    return bits % bound


@jit_inline
def draw_double(generator: Ints) -> float:
    """Draw a float in [0, 1), as `nextDouble()` does."""
    high = _draw_bits(generator, 26)
    return ((high << 27) + _draw_bits(generator, 27)) / (1 << 53)


@jit_entry_point
def shuffle_indices(count: int, generator: Ints) -> Ints:
    """Return range(count) permuted by Weka's Fisher-Yates shuffle. Advances `generator`."""
    order = np.arange(count)
    for index in range(count - 1, 0, -1):
        other = draw_bounded_int(generator, index + 1)
        order[index], order[other] = order[other], order[index]
    return order


class AliasTable(NamedTuple):
    """Walker's alias table: u in [i, i + 1) draws `rows[i]` if u < `thresholds[i]`, else `aliases[i]`."""

    rows: Ints
    aliases: Ints
    thresholds: Floats
    counts: Ints  # [row]: draws in the current set; 0 between calls of `draw_bag`


@jit_internal
def draw_uniforms(row_count: int, first_bag: int, end_bag: int, seed: int) -> Floats:
    """Return shuffled uniform variates in [0, row_count), as [bag, draw]. They do not depend on weights."""
    uniforms = np.empty((end_bag - first_bag, row_count))
    unshuffled = np.empty(row_count)
    tree_seeds = create_generator(seed)
    for bag in range(end_bag):
        tree_seed = draw_int(tree_seeds)
        if bag >= first_bag:
            generator = create_generator(seed + bag)
            for draw in range(row_count):
                unshuffled[draw] = row_count * draw_double(generator)
            for index, draw in enumerate(shuffle_indices(row_count, create_generator(tree_seed))):
                uniforms[bag - first_bag, index] = unshuffled[draw]
    return uniforms


@jit_internal
def build_alias_table(rows: Ints, weights: Floats) -> AliasTable:
    """Build the alias table in Ripley's layout. Another layout would draw other rows."""
    count = len(rows)
    total = 0.0
    for weight in weights:
        total += weight
    thresholds, aliases, worklist = np.empty(count), rows.copy(), np.empty(count, np.int64)
    small_count = 0
    large_index = count
    for index in range(count):
        thresholds[index] = count * weights[index] / total
        if thresholds[index] < 1:
            worklist[small_count] = index
            small_count += 1
        else:
            large_index -= 1
            worklist[large_index] = index
    for index in range(count - 1 if small_count else 0):
        if large_index == count:
            break
        aliases[worklist[index]] = rows[worklist[large_index]]
        thresholds[worklist[large_index]] += thresholds[worklist[index]] - 1
        large_index += thresholds[worklist[large_index]] < 1
    for index in range(count):
        thresholds[index] += index
    return AliasTable(rows, aliases, thresholds, np.zeros(count, np.int64))


@jit_inline
def draw_bag(arena: Arena, alias_table: AliasTable, uniforms: Floats) -> tuple[int, int, int]:
    """Append a bootstrap sample to `arena.rows` and `arena.weights`: its growing set, then its pruning set.

    Returns the offsets (growing start, pruning start, end), and advances `arena.used_counts`. Uses
    `alias_table.counts`, and leaves it zeroed.
    """
    check_capacity(arena, 0, 0, len(uniforms) + 1)
    pruning_count = (len(uniforms) + 2) // 3
    growing_start = arena.used_counts[ROWS]
    pruning_start = _append_draws(arena, alias_table, uniforms[pruning_count:])
    return growing_start, pruning_start, _append_draws(arena, alias_table, uniforms[:pruning_count])


@jit_inline
def _append_draws(arena: Arena, alias_table: AliasTable, uniforms: Floats) -> int:
    """Append each drawn row once, with its number of draws as its weight. Returns the end offset."""
    first = end = arena.used_counts[ROWS]
    for draw in range(len(uniforms)):
        bucket = np.uint32(uniforms[draw])
        primary, alias = alias_table.rows[bucket], alias_table.aliases[bucket]
        row = np.uint32(select_where(uniforms[draw] < alias_table.thresholds[bucket], primary, alias))
        arena.rows[end] = row
        end += alias_table.counts[row] == 0
        alias_table.counts[row] += 1
    for index in range(first, end):
        arena.weights[index] = alias_table.counts[arena.rows[index]]
        alias_table.counts[arena.rows[index]] = 0
    arena.used_counts[ROWS] = end
    return end
