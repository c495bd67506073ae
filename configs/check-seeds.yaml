# How far does a score move with the seed alone? It decides the folds, the bags and the chains.
datasets: [andro, atp1d, atp7d, edm, enb, jura, oes10, oes97, osales, scpf, sf1, sf2, slump, wq]
evaluation: {seed: [1, 2, 3, 4, 5]}
methods:
  - {name: lwrdg-sst-k50, regressor: sst, weighting: gravitation, k: 50}
  - {name: bwr-sst-k50, regressor: sst, weighting: distance, k: 50}
  - {name: lwrdg-erc-k50, regressor: erc, weighting: gravitation, k: 50}
  - {name: bwr-erc-k50, regressor: erc, weighting: distance, k: 50}
tables:
  - name: seeds
    title: LWRDG against BWR at k = 50, with five seeds
    groups:
      - [lwrdg-sst-k50, bwr-sst-k50]
      - [lwrdg-erc-k50, bwr-erc-k50]
