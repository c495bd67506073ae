# The paper's 20 local methods at fixed k. Its tables show each at its best k, which is optimistic.
extends: paper.yaml
reuse: results/paper
datasets:
  - {name: andro, curve: 2..100}
  - {name: edm, curve: 2..100}
  - {name: enb, curve: 2..100}
  - {name: jura, curve: 2..100}
  - {name: scpf, curve: 2..100}
  - {name: sf1, curve: 2..100}
  - {name: sf2, curve: 2..100}
  - {name: slump, curve: 2..100}
  - {name: atp1d, curve: 5..100 by 5}
  - {name: atp7d, curve: 5..100 by 5}
  - {name: oes10, curve: 5..100 by 5}
  - {name: oes97, curve: 5..100 by 5}
  - {name: osales, curve: 5..100 by 5}
  - {name: wq, curve: 5..100 by 5}
  - {name: rf1, curve: [3, 5, 10, 20, 40, 80]}
  - {name: rf2, curve: [3, 5, 10, 20, 40, 80]}
  # The paper seems to have had 2 folds on these.
  - {name: scm1d, curve: [3, 5, 10, 20, 40, 80], evaluation: {folds: 2}}
  - {name: scm20d, curve: [3, 5, 10, 20, 40, 80], evaluation: {folds: 2}}
