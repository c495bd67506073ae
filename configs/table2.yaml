# Table 2 of Reyes et al. (2018): does the kernel matter?
datasets: [andro, atp1d, atp7d, edm, enb, jura, oes10, oes97, osales, rf1, rf2, scm1d, scm20d, scpf, sf1, sf2, slump, wq]
evaluation: {folds: 10, seed: 1}
methods:
  - lwrdg-sst-linear
  - lwrdg-sst-epanechnikov
  - lwrdg-sst-tricube
  - lwrdg-sst-inverse
  - lwrdg-sst-gauss
  - lwrdg-erc-linear
  - lwrdg-erc-epanechnikov
  - lwrdg-erc-tricube
  - lwrdg-erc-inverse
  - lwrdg-erc-gauss
tables:
  - name: table2
    title: "Table 2: LWRDG with five kernels"
    published: 2
    groups:
      - [lwrdg-sst-linear, lwrdg-sst-epanechnikov, lwrdg-sst-tricube, lwrdg-sst-inverse, lwrdg-sst-gauss]
      - [lwrdg-erc-linear, lwrdg-erc-epanechnikov, lwrdg-erc-tricube, lwrdg-erc-inverse, lwrdg-erc-gauss]
