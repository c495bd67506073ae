"""The examples in docs/own-method.md and docs/python.md, run as they are written."""

import re
from pathlib import Path

import pandas as pd
import pytest

from lwrdg_cli import arrmse
from tests.commands import invoke_cli

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, languages):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture
def run_example(tmp_path):
    """Save the page's files under the names on their first lines, and return a function to run a config."""
    for block in read_code_blocks("own-method.md", "python|yaml"):
        (tmp_path / block.split()[1]).write_text(block, encoding="utf-8")

    def run(config):
        [command] = [block for block in read_code_blocks("own-method.md", "sh") if f"{config}.yaml" in block]
        assert invoke_cli(*command.split()[1:], working_directory=tmp_path).exit_code == 0
        return pd.read_csv(tmp_path / "runs" / config / "scores.csv", index_col=["method", "dataset"]).arrmse

    return run


@pytest.mark.usefixtures("data_dir")
def test_own_method_page_adds_only_its_column_to_paper_table(run_example, tmp_path):
    scores = run_example("mine")
    committed = pd.read_csv(ROOT / "results/paper/scores.csv", index_col=["method", "dataset"]).arrmse
    reused = scores.drop("shrunk", level="method")
    assert len(reused) == 20
    assert reused.to_dict() == pytest.approx(committed[reused.index].to_dict())
    assert scores["shrunk"].between(0.3, 1).tolist() == [True, True]
    assert any(
        "shrunk" in table.read_text(encoding="utf-8") for table in (tmp_path / "runs/mine").rglob("*.tex")
    )
    stored = [str(path.relative_to(tmp_path)) for path in (tmp_path / "runs/store").rglob("fold-*")]
    assert len(stored) == 20
    assert all("shrunk" in path for path in stored)


def test_own_method_page_model_beats_mean_in_each_role(run_example):
    scores = run_example("roles")
    assert (scores[["global", "local", "chained", "local-stack"]] < 1).all()


@pytest.mark.usefixtures("data_dir")
def test_python_page_examples_run():
    names = {}
    for block in read_code_blocks("python.md", "python"):
        exec(block, names)
    assert arrmse(names["Y_test"], names["predictions"], names["Y_train"]) < 0.2
    assert set(names["line"].validation_) == {"k", "degree"}
    assert names["search"].best_score_ > -0.2
