import numpy as np

from lwrdg_cli.models.auto.outliers import find_outliers, winsorise_targets


def test_find_outliers_ignores_rare_events_and_heavy_tails():
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(1000, 2))
    spikes = np.where(np.abs(inputs[:, 0]) < 0.015, 500, 0) + generator.normal(size=1000)  # not linear
    mostly_zero = np.r_[1, 2, 80, np.zeros(997)]
    targets = np.column_stack([spikes, mostly_zero, generator.lognormal(size=1000)])
    assert not find_outliers(inputs, targets, seed=1).any()


def test_winsorise_targets_clips_only_unexplained_extremes():
    x = np.r_[np.linspace(0, 1, 300), 6]
    winsorised = winsorise_targets(x[:, None], np.column_stack([x, x[::-1]]), seed=1)
    assert winsorised.max(axis=0).tolist() == [6, 1]
