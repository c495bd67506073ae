"""Weka's REPTree at its default settings: grown completely, pruned, then backfitted on all its rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

TIE_TOLERANCE = 1e-6  # relative; a later gain must exceed the best so far by this much
ROUNDING_TOLERANCE = 1e-9  # relative, wherever rounding could otherwise decide


class Rows(NamedTuple):
    inputs: np.ndarray
    target: np.ndarray
    weight: np.ndarray

    def compute_mean(self):
        return self.target[0] + self.weight @ (self.target - self.target[0]) / self.weight.sum()

    def compute_error(self, prediction):
        return self.weight @ (self.target - prediction) ** 2


class Split(NamedTuple):
    column: int
    threshold: float | None  # None for a nominal column
    fractions: np.ndarray  # per branch, its fraction of the non-missing growing weight

    def compute_memberships(self, inputs):
        """Return the fraction of each row that goes to each branch, as [branch, row]."""
        values = inputs[:, self.column]
        if self.threshold is None:
            is_member = values == np.arange(len(self.fractions))[:, None]
        else:
            is_member = np.array([values < self.threshold, values >= self.threshold])
        return np.where(is_member.any(axis=0), is_member, self.fractions[:, None])

    def partition_rows(self, rows):
        return [
            Rows(
                rows.inputs[membership > 0],
                rows.target[membership > 0],
                (rows.weight * membership)[membership > 0],
            )
            for membership in self.compute_memberships(rows.inputs)
        ]


@dataclass
class Node:
    growing: Rows
    growing_mean: float  # for an empty branch, its parent's
    split: Split | None = None
    children: list = field(default_factory=list)
    value: float = np.nan


def fit_tree(inputs, category_counts, target, growing_rows, pruning_rows):
    growing, pruning = (
        Rows(inputs[rows], target[rows], np.ones(len(rows))) for rows in (growing_rows, pruning_rows)
    )
    variance = growing.compute_error(growing.compute_mean()) / len(growing_rows) if growing_rows else 0
    root = grow_node(growing, category_counts, 0.001 * variance, parent_mean=0.0)
    prune_node(root, pruning)
    backfit_node(root, pruning, parent_value=np.nan)
    return root


def grow_node(rows, category_counts, min_variance, parent_mean):
    weight = rows.weight.sum()
    node = Node(rows, rows.compute_mean() if weight else parent_mean)
    error = rows.compute_error(node.growing_mean)
    if weight < 4 * (1 - ROUNDING_TOLERANCE) or error == 0 or error / weight < min_variance:
        return node
    splits = [
        split
        for column, category_count in enumerate(category_counts)
        if (split := find_best_split(rows, column, category_count))
    ]
    if not splits:
        return node
    gains = [compute_gain(split, rows) for split in splits]
    best = find_first_maximum(gains)
    branches = splits[best].partition_rows(rows)
    if (
        gains[best] > ROUNDING_TOLERANCE * error
        and sum(part.weight.sum() >= 2 * (1 - ROUNDING_TOLERANCE) for part in branches) >= 2
    ):
        node.split = splits[best]
        node.children = [
            grow_node(part, category_counts, min_variance, node.growing_mean) for part in branches
        ]
    return node


def find_best_split(rows, column, category_count):
    """Return a column's best split of the rows where it is not missing, or None."""
    is_present = ~np.isnan(rows.inputs[:, column])
    values, weight, target = rows.inputs[is_present, column], rows.weight[is_present], rows.target[is_present]
    distinct = np.unique(values)
    if len(distinct) < 2:
        return None
    if category_count:
        return Split(column, None, np.bincount(values.astype(int), weight, category_count) / weight.sum())
    centred = weight * (target - Rows(values, target, weight).compute_mean())
    left = values < distinct[1:, None]  # [threshold, row]
    gains = (left @ centred) ** 2 / (left @ weight) + (~left @ centred) ** 2 / (~left @ weight)
    best = find_first_maximum(gains.tolist())
    lower, upper = distinct[best : best + 2]
    threshold = (lower + upper) / 2 if (lower + upper) / 2 > lower else upper
    return Split(column, threshold, np.array([left[best] @ weight, ~left[best] @ weight]) / weight.sum())


def compute_gain(split, rows):
    """Return the reduction in squared error: the weighted squares of the branch means about the node's."""
    memberships = split.compute_memberships(rows.inputs)[split.fractions > 0]
    return np.sum(
        (memberships @ (rows.weight * (rows.target - rows.compute_mean()))) ** 2 / (memberships @ rows.weight)
    )


def find_first_maximum(gains):
    best = 0
    for index, gain in enumerate(gains):
        if gain > gains[best] * (1 + TIE_TOLERANCE):
            best = index
    return best


def prune_node(node, rows):
    """Prune bottom-up, and return the remaining error on the pruning `rows`."""
    leaf_error = rows.compute_error(node.growing_mean)
    if node.split:
        subtree_error = sum(map(prune_node, node.children, node.split.partition_rows(rows), strict=False))
        if subtree_error < leaf_error * (1 - ROUNDING_TOLERANCE):
            return subtree_error
    node.split, node.children = None, []
    return leaf_error


def backfit_node(node, pruning, parent_value):
    all_rows = Rows(*map(np.concatenate, zip(node.growing, pruning, strict=True)))
    node.value = all_rows.compute_mean() if len(all_rows.target) else parent_value
    if node.split:
        for child, part in zip(node.children, node.split.partition_rows(pruning), strict=True):
            backfit_node(child, part, node.value)


def predict_tree(node, queries):
    if not node.split:
        return np.full(len(queries), node.value)
    branches = zip(node.split.compute_memberships(queries), node.children, strict=True)
    return sum(
        membership * predict_tree(child, queries) for membership, child in branches if membership.any()
    )
