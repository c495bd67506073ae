"""ST, SST and ERC, global and local; the folds; and the choice of k."""

from math import factorial

import numpy as np

from tests.reference.bags import draw_bags
from tests.reference.java import JavaRandom, shuffle_indices
from tests.reference.neighbours import compute_masses, find_neighbourhood
from tests.reference.tree import fit_tree, predict_tree


def make_folds(row_count, count=10, seed=1):
    """Return each fold's training rows and test rows."""
    test_folds = np.array_split(shuffle_indices(row_count, JavaRandom(seed)), count)
    return [
        (np.concatenate(test_folds[:fold] + test_folds[fold + 1 :]), test_folds[fold])
        for fold in range(count)
    ]


def predict(
    train_inputs,
    category_counts,
    train_targets,
    queries,
    regressor,
    weighting=None,
    kernel="linear",
    k=20,
    trees=100,
    seed=1,
    weighted_second_stage=False,
    *,
    chains=10,
    neighbourhood_weight=True,
    sample_weight=None,
):
    """Predict [query, target] with "mean", "st", "sst" or "erc". `sample_weight` is for a global model."""

    def fit_and_predict(rows, weights, model_queries):
        if regressor == "mean":
            return np.tile(weights @ train_targets[rows] / weights.sum(), (len(model_queries), 1))
        bagging = Bagging(
            train_inputs[rows], category_counts, train_targets[rows], model_queries, trees, seed
        )
        if regressor == "erc":
            return predict_chains(bagging, weights, chains)
        if regressor == "sst":
            return predict_stacked(bagging, weights, weights if weighted_second_stage else np.ones(len(rows)))
        return predict_single_target(bagging, weights)

    ones = np.ones(len(train_inputs))
    if weighting is None:
        return fit_and_predict(
            np.arange(len(ones)), ones if sample_weight is None else sample_weight, queries
        )
    has_masses = weighting == "gravitation" and neighbourhood_weight
    masses = compute_masses(train_inputs, category_counts, train_targets, k) if has_masses else ones
    neighbourhoods = [
        find_neighbourhood(train_inputs, category_counts, query, weighting, kernel, k, masses)
        for query in queries
    ]
    return np.vstack(
        [fit_and_predict(*neighbourhoods[index], queries[[index]]) for index in range(len(queries))]
    )


class Bagging:
    """Bagged trees on one training set, for one set of queries."""

    def __init__(self, inputs, category_counts, targets, queries, trees, seed):
        self.inputs, self.category_counts, self.targets, self.queries = (
            inputs,
            list(category_counts),
            targets,
            queries,
        )
        self.target_count, self.trees, self.seed = targets.shape[1], trees, seed

    def estimate_target(self, target, weights, estimates):
        """Fit on the inputs and the true values of the targets in `estimates`; predict from the estimates."""
        input_targets = sorted(estimates)
        inputs, category_counts = (
            np.column_stack([self.inputs, self.targets[:, input_targets]]),
            self.category_counts + [0] * len(input_targets),
        )
        queries = np.column_stack([self.queries, *(estimates[other] for other in input_targets)])
        forest = [
            fit_tree(inputs, category_counts, self.targets[:, target], growing, pruning)
            for growing, pruning in draw_bags(weights.tolist(), self.trees, self.seed)
        ]
        return np.mean([predict_tree(tree, queries) for tree in forest], axis=0)


def predict_single_target(bagging, weights):
    return np.column_stack(
        [bagging.estimate_target(target, weights, {}) for target in range(bagging.target_count)]
    )


def predict_stacked(bagging, weights, second_weights):
    first_stage = dict(enumerate(predict_single_target(bagging, weights).T))
    return np.column_stack(
        [
            bagging.estimate_target(
                target,
                second_weights,
                {other: first_stage[other] for other in first_stage if other != target},
            )
            for target in first_stage
        ]
    )


def predict_chains(bagging, weights, chains):
    predictions = []
    for order in draw_chain_orders(bagging.target_count, chains, bagging.seed):
        estimates = {}
        for target in order:
            estimates[target] = bagging.estimate_target(target, weights, estimates)
        predictions.append(np.column_stack([estimates[target] for target in sorted(estimates)]))
    return np.mean(predictions, axis=0)


def draw_chain_orders(target_count, chains, seed):
    generator, orders = JavaRandom(seed), []
    while len(orders) < min(chains, factorial(target_count)):
        order = shuffle_indices(target_count, generator)
        if order not in orders:
            orders.append(order)
    return orders


def choose_k(
    inputs, category_counts, targets, regressor, weighting, ks, inner_folds=5, rows=30, trees=20, **method
):
    """Return the k with the lowest aRRMSE pooled over the inner folds, and each k's score."""
    scores = {}
    for k in sorted({min(k, len(inputs)) for k in ks}):
        errors = baseline_errors = 0
        for fold in np.array_split(np.arange(len(inputs)), inner_folds):
            training_rows, validation_rows = np.setdiff1d(np.arange(len(inputs)), fold), fold[:rows]
            training = inputs[training_rows], category_counts, targets[training_rows]
            predicted = predict(
                *training, inputs[validation_rows], regressor, weighting, k=k, trees=trees, **method
            )
            errors += ((targets[validation_rows] - predicted) ** 2).sum(axis=0)
            baseline_errors += ((targets[validation_rows] - targets[training_rows].mean(axis=0)) ** 2).sum(
                axis=0
            )
        scores[k] = np.sqrt(errors / baseline_errors).mean()
    return min(scores, key=scores.get), scores
