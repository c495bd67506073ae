# Table 4 of Reyes et al. (2018): does gravitation beat plain distance weighting, with ERC?
datasets: [andro, atp1d, atp7d, edm, enb, jura, oes10, oes97, osales, rf1, rf2, scm1d, scm20d, scpf, sf1, sf2, slump, wq]
evaluation: {folds: 10, seed: 1}
methods:
  - lwrdg-erc-linear
  - bwr-erc-linear
  - lwrdg-erc-epanechnikov
  - bwr-erc-epanechnikov
  - lwrdg-erc-tricube
  - bwr-erc-tricube
  - lwrdg-erc-inverse
  - bwr-erc-inverse
  - lwrdg-erc-gauss
  - bwr-erc-gauss
tables:
  - name: table4
    title: "Table 4: LWRDG against BWR, with ERC"
    published: 4
    groups:
      - [lwrdg-erc-linear, bwr-erc-linear]
      - [lwrdg-erc-epanechnikov, bwr-erc-epanechnikov]
      - [lwrdg-erc-tricube, bwr-erc-tricube]
      - [lwrdg-erc-inverse, bwr-erc-inverse]
      - [lwrdg-erc-gauss, bwr-erc-gauss]
