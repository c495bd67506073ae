"""The guides' examples, run as they are written."""

import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from lwrdg_cli.resources import DATA_DIRECTORY
from tests.commands import invoke_cli


def run_guide(page):
    """Save the page's named blocks as files, run its commands, and find its text blocks in their output."""
    guide = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    shutil.copytree(DATA_DIRECTORY, "data")
    output = ""
    for language, name, text in re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", guide, re.MULTILINE | re.DOTALL):
        if name:
            Path(name).write_text(text, encoding="utf-8")
        elif language == "text":
            assert text in output.replace("\\", "/")
        elif language == "python":
            exec(text, {})
        elif language == "sh":
            for line in text.splitlines():
                command, _, target = line.partition(" > ")
                arguments = shlex.split(command, comments=True)[1:]
                jobs_option = ["--jobs", 1] if arguments[0] in ("run", "evaluate", "predict") else []
                result = invoke_cli(*arguments, *jobs_option)
                assert result.exit_code == 0, result.stderr
                output = result.output
                if target:
                    Path(target.strip()).write_bytes(result.stdout_bytes)


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_own_data_guide_runs():
    run_guide("own-data.md")
    scores = pd.read_csv("runs/greenhouse/scores.csv", index_col="method")["arrmse"]
    assert list(scores.index) == ["mean", "knn", "least-squares", "extra-trees", "lwrdg-erc-linear", "auto"]
    assert (scores.drop("mean") < 0.9).all()
    assert Path("runs/greenhouse/report.html").exists()
    assert len(pd.read_csv("runs/holdout/scores.csv")) == 3


@pytest.mark.usefixtures("data_dir")
def test_experiments_guide_runs():
    run_guide("experiments.md")
    study = Path("runs/study")
    assert (study / "main.tex").read_text("utf-8").count(r"$\pm$") == 6 * 4 + 1  # the cells, and the legend
    assert "landmarks=3" in (study / "ablation.md").read_text("utf-8")
    assert "landmarks" in (study / "chosen-values.md").read_text("utf-8")
    assert len(pd.read_csv(study / "times.csv")) == 6 * 7
    assert len(pd.read_csv(study / "learning-curves.csv")) == 6 * 7
    guide = (Path(__file__).parents[2] / "docs/experiments.md").read_text("utf-8")
    file_names = re.findall(r"`(\S+\.(?:tex|pdf))`", guide)
    assert len(file_names) == 12
    assert [name for name in file_names if not (study / name).exists()] == []
    assert Path("runs/study-pooled/main.bayesian.tex").exists()
    assert (pd.read_csv("runs/elsewhere/scores.csv")["arrmse"].round(9) == 1).all()
