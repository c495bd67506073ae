# A small experiment on made-up data, which needs no network.
datasets:
  - {name: demo, path: ../data/demo.arff, targets: 3}
methods:
  - lwrdg-erc-linear
  - bwr-erc-linear
  - global-erc
  - knn
  - least-squares
  - mean
