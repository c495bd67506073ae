# Does the neighbourhood weight add anything? Gravitation with w = 1 for every row.
datasets: [andro, atp1d, atp7d, edm, enb, jura, oes10, oes97, osales, rf1, rf2, scm1d, scm20d, scpf, sf1, sf2, slump, wq]
reuse: results/paper
methods:
  - lwrdg-sst-linear
  - lwrdg-erc-linear
  - {name: sst-unit-w, regressor: sst, weighting: gravitation, params: {neighbourhood_weight: false}}
  - {name: erc-unit-w, regressor: erc, weighting: gravitation, params: {neighbourhood_weight: false}}
tables:
  - name: unit-weight
    title: The neighbourhood weight against w = 1
    groups:
      - [lwrdg-sst-linear, sst-unit-w]
      - [lwrdg-erc-linear, erc-unit-w]
