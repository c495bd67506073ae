# MULAN drops the row weights in SST's second stage. What if it kept them?
datasets: [andro, atp1d, atp7d, edm, enb, jura, oes10, oes97, osales, rf1, rf2, scm1d, scm20d, scpf, sf1, sf2, slump, wq]
reuse: results/paper
methods:
  - lwrdg-sst-linear
  - {name: lwrdg-sst-weighted, regressor: sst, weighting: gravitation, params: {weighted_second_stage: true}}
  - {name: bwr-sst-weighted, regressor: sst, weighting: distance, params: {weighted_second_stage: true}}
tables:
  - name: second-stage
    title: SST with a weighted second stage
    groups:
      - [lwrdg-sst-weighted, lwrdg-sst-linear, bwr-sst-weighted]
    pairs:
      - [lwrdg-sst-weighted, lwrdg-sst-linear]
      - [lwrdg-sst-weighted, bwr-sst-weighted]
