"""`auto`: a stacked ensemble of diverse base learners, with every choice made on the training rows."""

from lwrdg_cli.models.auto.estimator import AutoRegressor, LocalAutoRegressor

__all__ = ["AutoRegressor", "LocalAutoRegressor"]
