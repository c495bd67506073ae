"""Methods as a config specifies them: their registry, cache keys, cost estimates and estimators."""
