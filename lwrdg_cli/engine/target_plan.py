"""ST, SST and ERC as one structure: a DAG of single-target models, in topological order.

Each step fits one model for one target. Besides the inputs, the model may use other targets: their true
values when fitting, and the estimates of earlier steps when predicting.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import factorial
from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arrays import Bools, Floats, Ints
from lwrdg_cli.engine.jit import jit_inline
from lwrdg_cli.engine.sampling import create_generator, shuffle_indices


class MultiTargetStrategy(NamedTuple):
    """A problem transformation from one multi-target model to single-target models."""

    regressor: str  # "st", "sst" or "erc"
    weighted_second_stage: bool = False
    chains: int = 10


class TargetModel(NamedTuple):
    """One step of a plan."""

    target: int
    dependencies: tuple[int, ...]  # the steps whose targets this model uses as inputs, in target order
    weighted: bool  # whether the model is fitted with the row weights


class TargetPlan(NamedTuple):
    """The models of one or more strategies."""

    steps: tuple[TargetModel, ...]  # in topological order
    outputs: tuple[tuple[int, ...], ...]  # per strategy, its final steps: chain by chain, in target order
    target_count: int


@lru_cache(maxsize=256)
def plan_target_models(
    strategies: tuple[MultiTargetStrategy, ...], target_count: int, seed: int
) -> TargetPlan:
    """Plan the models of all `strategies`. A model that several of them need appears once."""
    step_indices: dict[TargetModel, int] = {}

    def add_step(target: int, step_by_target: dict[int, int], weighted: bool = True) -> int:
        dependencies = tuple(step_by_target[other] for other in sorted(step_by_target) if other != target)
        return step_indices.setdefault(TargetModel(target, dependencies, weighted), len(step_indices))

    def add_strategy(strategy: MultiTargetStrategy) -> Sequence[int]:
        if strategy.regressor == "erc":
            links: list[int] = []
            for order in draw_chain_orders(target_count, strategy.chains, seed):
                earlier: dict[int, int] = {}
                for target in order:
                    earlier[target] = add_step(target, earlier)
                links += [earlier[target] for target in range(target_count)]
            return links
        first_stage = {target: add_step(target, {}) for target in range(target_count)}
        if strategy.regressor == "st":
            return list(first_stage.values())
        return [
            add_step(target, first_stage, strategy.weighted_second_stage) for target in range(target_count)
        ]

    outputs = tuple(tuple(add_strategy(strategy)) for strategy in strategies)
    return TargetPlan(tuple(step_indices), outputs, target_count)


def draw_chain_orders(target_count: int, chain_count: int, seed: int) -> list[tuple[int, ...]]:
    """Draw min(chain_count, target_count!) distinct permutations of the targets."""
    generator = create_generator(seed)
    orders: dict[tuple[int, ...], None] = {}
    while len(orders) < min(chain_count, factorial(target_count)):
        orders[tuple(shuffle_indices(target_count, generator).tolist())] = None
    return list(orders)


def average_outputs(plan: TargetPlan, estimates: Floats) -> Floats:
    """Convert estimates[step, query] to predictions[strategy, query, target], averaging over chains."""
    by_chain = [np.reshape(outputs, (-1, plan.target_count)) for outputs in plan.outputs]
    return np.stack([estimates[steps].mean(axis=0).T for steps in by_chain])


@lru_cache(maxsize=256)
def find_required_steps(plan: TargetPlan, strategy_index: int) -> Bools:
    """Return a mask of the steps on which the strategy at `strategy_index` depends."""
    is_required = np.zeros(len(plan.steps), np.bool_)
    is_required[list(plan.outputs[strategy_index])] = True
    for index in reversed(range(len(plan.steps))):
        is_required[list(plan.steps[index].dependencies)] |= is_required[index]
    return is_required


class PlanArrays(NamedTuple):
    """A plan's steps as arrays, for compiled code."""

    targets: Ints  # [step]
    dependencies: Ints  # [step, target]: the step that estimates this target, or -1 if it is not an input
    weighted: Bools  # [step]


@lru_cache(maxsize=256)
def build_plan_arrays(plan: TargetPlan) -> PlanArrays:
    """Convert `plan` to arrays. The result is cached, and must not be modified."""
    dependencies = np.full((len(plan.steps), plan.target_count), -1)
    for index, step in enumerate(plan.steps):
        for dependency in step.dependencies:
            dependencies[index, plan.steps[dependency].target] = dependency
    return PlanArrays(
        targets=np.array([step.target for step in plan.steps]),
        dependencies=dependencies,
        weighted=np.array([step.weighted for step in plan.steps]),
    )


@jit_inline
def copy_estimates(query: Floats, dependencies: Ints, estimates: Floats) -> None:
    """Write the `estimates` of a step's dependencies to the target columns at the end of `query`."""
    input_count = len(query) - len(dependencies)
    for target in range(len(dependencies)):
        if dependencies[target] >= 0:
            query[input_count + target] = estimates[dependencies[target]]
