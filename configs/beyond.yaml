# Is `auto` more accurate than the paper's method and two common baselines? See docs/auto.md.
datasets: [andro, atp1d, atp7d, edm, enb, jura, oes10, oes97, osales, rf1, rf2, scm1d, scm20d, scpf, sf1, sf2, slump, wq]
evaluation: {folds: 10, seed: 1}
reuse: results/paper
methods: [auto, extra-trees, knn, lwrdg-erc-linear]
tables:
  - name: beyond
    title: "auto against the paper's method and two baselines"
    groups:
      - [auto, extra-trees, knn, lwrdg-erc-linear]
    pairs:
      - [auto, extra-trees]
      - [auto, lwrdg-erc-linear]
