# The whole experiment of Reyes et al. (2018): 18 datasets by 22 methods, as Tables 2 to 5.
extends: [table2.yaml, table3.yaml, table4.yaml, table5.yaml]
