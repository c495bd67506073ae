"""Weighted bootstrap samples, each divided into a growing set and a pruning set."""

from math import ceil

from tests.reference.java import JavaRandom, shuffle_indices


def build_alias_table(weights):
    """Return the thresholds and aliases of Walker's alias method, in Ripley's layout."""
    row_count = len(weights)
    aliases = list(range(row_count))
    if min(weights) == max(weights):
        return [1.0] * row_count, aliases
    total = sum(weights)
    thresholds = [row_count * weight / total for weight in weights]
    small_rows = [row for row in range(row_count) if thresholds[row] < 1]
    worklist = small_rows + [row for row in reversed(range(row_count)) if thresholds[row] >= 1]
    large_index = len(small_rows)
    if small_rows:
        for row in worklist[:-1]:
            if large_index == row_count:
                break
            aliases[row] = worklist[large_index]
            thresholds[worklist[large_index]] -= 1 - thresholds[row]
            if thresholds[worklist[large_index]] < 1:
                large_index += 1
    return thresholds, aliases


def draw_bags(weights, tree_count, seed):
    """Yield each tree's growing rows and pruning rows."""
    row_count = len(weights)
    thresholds, aliases = build_alias_table(weights)
    tree_seeds = JavaRandom(seed)
    for bag in range(tree_count):
        generator = JavaRandom(seed + bag)
        uniforms = [row_count * generator.draw_double() for _ in range(row_count)]
        draws = [int(u) if u < int(u) + thresholds[int(u)] else aliases[int(u)] for u in uniforms]
        shuffled = [draws[index] for index in shuffle_indices(row_count, JavaRandom(tree_seeds.draw_int()))]
        yield shuffled[ceil(row_count / 3) :], shuffled[: ceil(row_count / 3)]
