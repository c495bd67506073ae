# Shuffled folds put a test row's neighbours in time into its training set. Does local beat global without that?
datasets: [andro, atp1d, atp7d, rf1, rf2, scm1d, scm20d]
evaluation: {shuffle: false}
methods: [lwrdg-sst-linear, global-sst, lwrdg-erc-linear, global-erc]
tables:
  - name: contiguous
    title: Local against global models, on contiguous folds of the time series
    groups:
      - [lwrdg-sst-linear, global-sst]
      - [lwrdg-erc-linear, global-erc]
