"""The compiled core: arrays in, arrays out.

Neighbours:

    neighbour_weighter  the entry point, which connects the search to the weighting rules
    heom                the distance
    neighbour_search    exact k nearest neighbours on a k-d tree
    weighting, kernels  gravitation and distance weights

Bagged REPTrees, from the top down:

    local_trees         the entry point for trees on each query's neighbours
    global_trees        the entry point for trees on all rows
    target_plan         ST, SST and ERC as a DAG of single-target models
    sampling            Java's generator, and Weka's bootstrap samples
    pruning             lazy reduced-error pruning, and tree traversal
    tree_builder        stopping rules and child nodes
    split_search        a node's best splits, by sorting
    perfect_split       lets a small node skip the sorting
    histograms          lets a large node skip columns
    ranked_columns      the split search's data layout
    arena               the allocator for nodes and rows

Infrastructure: `simd`, `sorting` and `jit`. `arrays`, `kernels`, `memory` and `cpu_timer` import no numba.
"""
