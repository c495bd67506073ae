# The paper's methods against the field's standard baselines. See docs/baselines.md.
# `skip_methods` lists what results/field lacks, so that a config that reuses it computes only its own methods.
datasets:
  - andro
  - atp1d
  - atp7d
  - edm
  - enb
  - jura
  - oes10
  - oes97
  - osales
  - rf1
  - name: rf2
    skip_methods: [global-sst-cv, global-erc-cv]
  - name: scm1d
    skip_methods: [global-sst-cv, global-erc-cv]
  - scm20d
  - scpf
  - sf1
  - sf2
  - slump
  - wq
evaluation: {folds: 10, seed: 1}
reuse: [results/paper, results/beyond]
methods: [lwrdg-sst-linear, lwrdg-erc-linear, global-sst, global-erc, global-st, global-sst-train, global-sst-cv,
          global-erc-train, global-erc-cv, rlc, random-forest, extra-trees, gradient-boosting, svr, svr-chain, pls,
          local-pls, knn, mean, local-auto, auto]
tables:
  - name: field
    title: "The paper's methods against the field's baselines"
    groups:
      - [lwrdg-sst-linear, lwrdg-erc-linear, global-sst, global-erc, global-st, global-sst-train, global-sst-cv,
         global-erc-train, global-erc-cv, rlc, random-forest, extra-trees, gradient-boosting, svr, svr-chain, pls,
         local-pls, knn, mean, local-auto, auto]
    pairs:
      - [lwrdg-sst-linear, global-sst-cv]
      - [lwrdg-erc-linear, global-erc-cv]
      - [lwrdg-erc-linear, global-st]
      - [local-auto, global-erc-train]
      - [local-auto, extra-trees]
    other_papers: [svr, svr-chain, global-st, lwrdg-erc-linear, auto]
  - name: all-datasets
    title: "The methods that have a score on all 18 datasets"
    groups:
      - [lwrdg-sst-linear, lwrdg-erc-linear, global-sst, global-erc, global-st, global-sst-train, global-erc-train, rlc,
         random-forest, extra-trees, gradient-boosting, svr, svr-chain, pls, local-pls, knn, mean, local-auto, auto]
