"""The reference implementation that tests the engine: complete trees, one model at a time, no shared code.

Inputs are float arrays with NaN for a missing value. `category_counts` is 0 for a numeric column. A nominal
column holds the codes 0..category_count-1, and any other code is a category unseen in training.
"""

from tests.reference.method import choose_k, make_folds, predict

__all__ = ["choose_k", "make_folds", "predict"]
