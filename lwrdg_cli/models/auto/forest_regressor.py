"""`auto`'s extra trees as an estimator, for the permutation importance in the report of `evaluate`."""

import numpy as np

from lwrdg_cli.engine.arrays import Floats, TrainingSet
from lwrdg_cli.metrics import compute_target_means
from lwrdg_cli.models.auto.base_learners import grow_forest
from lwrdg_cli.models.auto.transformers import Standardiser
from lwrdg_cli.models.base import BaseTabularRegressor
from lwrdg_cli.models.encoding import NumericEncoder
from lwrdg_cli.splitters import Splitter

_TREE_COUNT = 100
_SEED = 1


class CompiledExtraTrees(BaseTabularRegressor):
    """One forest on the z-scores of all targets.

    It approximates the method `extra-trees`, and is several times as fast. It imputes missing inputs, and
    limits the leaf size and the split candidates on large tables. Unlike `auto`, it pools no rare categories,
    which would hide their column's importance.
    """

    shares_targets = True
    is_tuned = False

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        self.numeric_encoder_ = NumericEncoder(training.inputs, training.category_counts)
        features = self.numeric_encoder_.transform(training.inputs)
        self.input_standardiser_ = Standardiser.from_table(features)
        self.target_standardiser_ = Standardiser.from_table(training.targets)
        self.target_means_ = compute_target_means(training.targets)
        inputs = self.input_standardiser_.transform(features)
        targets = self.target_standardiser_.transform(training.targets)
        self.forest_ = (
            grow_forest(inputs, targets, _TREE_COUNT, _SEED) if inputs.size and targets.size else None
        )

    def _predict(self, queries: Floats) -> Floats:
        predictions = np.tile(self.target_means_, (len(queries), 1))
        if self.forest_ is not None:
            inputs = self.input_standardiser_.transform(self.numeric_encoder_.transform(queries))
            standardiser = self.target_standardiser_
            predictions[:, standardiser.is_varying] += self.forest_.predict(inputs) * standardiser.scales
        return predictions
