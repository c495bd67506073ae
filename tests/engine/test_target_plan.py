from lwrdg_cli.engine.sampling import create_generator, shuffle_indices
from lwrdg_cli.engine.target_plan import (
    MultiTargetStrategy,
    draw_chain_orders,
    find_required_steps,
    plan_target_models,
)


def test_shuffle_indices_matches_weka():
    assert shuffle_indices(10, create_generator(1)).tolist() == [6, 9, 7, 8, 4, 2, 0, 3, 1, 5]


def test_chain_orders_match_mulan_and_are_distinct():
    assert draw_chain_orders(6, 10, seed=1)[:2] == [(4, 2, 0, 1, 5, 3), (0, 3, 1, 2, 5, 4)]
    assert len(set(draw_chain_orders(3, 10, seed=1))) == 6


def test_plan_shares_steps_between_strategies():
    plan = plan_target_models(
        (MultiTargetStrategy("sst"), MultiTargetStrategy("erc")), target_count=2, seed=1
    )
    stacking, chains = find_required_steps(plan, 0), find_required_steps(plan, 1)
    assert (stacking.sum(), chains.sum(), len(plan.steps)) == (4, 4, 6)
