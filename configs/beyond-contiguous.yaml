# The time series, with each fold one stretch of time: no test row has its neighbours in the training set.
datasets: [andro, atp1d, atp7d, rf1, rf2, scm1d, scm20d]
evaluation: {folds: 10, seed: 1, shuffle: false}
methods: [auto, extra-trees, knn]
tables:
  - name: contiguous
    title: "The time series under contiguous folds"
    groups:
      - [auto, extra-trees, knn]
