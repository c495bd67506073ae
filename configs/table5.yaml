# Table 5 of Reyes et al. (2018): do local models beat global ones?
datasets: [andro, atp1d, atp7d, edm, enb, jura, oes10, oes97, osales, rf1, rf2, scm1d, scm20d, scpf, sf1, sf2, slump, wq]
evaluation: {folds: 10, seed: 1}
methods:
  - lwrdg-sst-linear
  - global-sst
  - lwrdg-erc-linear
  - global-erc
tables:
  - name: table5
    title: "Table 5: local against global models"
    published: 5
    groups:
      - [lwrdg-sst-linear, global-sst]
      - [lwrdg-erc-linear, global-erc]
