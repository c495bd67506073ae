"""The scikit-learn estimators: they validate parameters, encode tables and call the engine."""
