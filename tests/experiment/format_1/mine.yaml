datasets:
  - {name: soil, path: soil.csv, targets: [ph, clay]}
evaluation: {folds: 2, seed: [1, 2]}
methods:
  - mean
  - {name: near, regressor: mean, weighting: distance, k: [2, 4], best_k_on_test: true}
