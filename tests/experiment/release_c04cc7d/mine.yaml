datasets:
  - {name: soil, path: soil.csv, targets: [ph, clay]}
evaluation: {folds: 2}
methods:
  - mean
  - extra-trees
  - {name: ridge, regressor: sklearn.linear_model.Ridge, params: {alpha: 2}}
