import pandas as pd
import pytest

from lwrdg_cli.report.comparison import ScoreTable
from lwrdg_cli.report.render import figures
from lwrdg_cli.report.tradeoffs import build_pareto_front

SECONDS = {"slow": 10, "dominated": 2, "fast": 0, "tied": 5, "middle": 1}
ERRORS = {"slow": 0.1, "dominated": 0.6, "fast": 0.9, "tied": 0.5, "middle": 0.5}
TIMES = pd.DataFrame(
    [
        [dataset, method, factor * seconds, 0]
        for dataset, factor in (("x", 1), ("y", 4), ("z", 9))
        for method, seconds in SECONDS.items()
    ],
    columns=["dataset", "method", "fit_seconds", "predict_seconds"],
)
SCORES = pd.DataFrame([ERRORS, ERRORS, ERRORS | {"slow": None}], index=list("xyz"))


@pytest.mark.parametrize(
    ("higher_is_better", "expected"), [(False, ["fast", "middle", "slow"]), (True, ["fast"])]
)
def test_pareto_front_holds_methods_that_no_faster_one_matches(higher_is_better, expected):
    subsection = build_pareto_front(TIMES, ScoreTable(SCORES, higher_is_better=higher_is_better))
    [table], [plot] = subsection.tables, subsection.plots
    assert [row[0].text for row in table.body if row[1].text == "yes"] == plot.arguments["front"] == expected
    assert plot.arguments["points"]["slow"] == pytest.approx([20, 0.1])
    assert table.caveats == ["Excluded for a missing score: z (from the means)."]
    svg, _ = figures.render_figure(figures.plot_pareto_front, plot.arguments)
    assert all(method in svg for method in SECONDS)
    assert "mathdefault" not in svg


def test_pareto_front_needs_two_methods():
    assert not build_pareto_front(TIMES[TIMES["method"] == "slow"], ScoreTable(SCORES)).tables
