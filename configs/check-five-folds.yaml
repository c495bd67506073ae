# Other work uses 5 folds on rf1 and rf2. Could the paper's cells come from such runs?
datasets: [rf1, rf2]
evaluation: {folds: 5}
methods: [lwrdg-sst-linear, global-sst, lwrdg-erc-linear, global-erc]
tables:
  - name: five-folds
    title: Local against global models, on 5 folds
    groups:
      - [lwrdg-sst-linear, global-sst]
      - [lwrdg-erc-linear, global-erc]
