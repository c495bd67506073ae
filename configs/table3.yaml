# Table 3 of Reyes et al. (2018): does gravitation beat plain distance weighting, with SST?
datasets: [andro, atp1d, atp7d, edm, enb, jura, oes10, oes97, osales, rf1, rf2, scm1d, scm20d, scpf, sf1, sf2, slump, wq]
evaluation: {folds: 10, seed: 1}
methods:
  - lwrdg-sst-linear
  - bwr-sst-linear
  - lwrdg-sst-epanechnikov
  - bwr-sst-epanechnikov
  - lwrdg-sst-tricube
  - bwr-sst-tricube
  - lwrdg-sst-inverse
  - bwr-sst-inverse
  - lwrdg-sst-gauss
  - bwr-sst-gauss
tables:
  - name: table3
    title: "Table 3: LWRDG against BWR, with SST"
    published: 3
    groups:
      - [lwrdg-sst-linear, bwr-sst-linear]
      - [lwrdg-sst-epanechnikov, bwr-sst-epanechnikov]
      - [lwrdg-sst-tricube, bwr-sst-tricube]
      - [lwrdg-sst-inverse, bwr-sst-inverse]
      - [lwrdg-sst-gauss, bwr-sst-gauss]
