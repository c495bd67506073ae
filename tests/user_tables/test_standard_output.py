"""What reaches standard output when it is redirected."""

import os
import subprocess

from lwrdg_cli.resources import DATA_DIRECTORY
from tests.experiment.support import COMMAND

DEMO = DATA_DIRECTORY / "demo.arff"
VERBOSE_MODEL = """
import ctypes, os
from sklearn.linear_model import Ridge

class Model(Ridge):
    def fit(self, X, y):
        print("from Python")
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).puts(b"from C")
        return super().fit(X, y)
"""


def test_predict_redirects_model_logs_to_stderr(tmp_path):
    (tmp_path / "verbose.py").write_text(VERBOSE_MODEL)
    command = [*COMMAND, "predict", DEMO, DEMO, "--targets", "sugar", "--method", "verbose.Model"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.startswith("sugar\n") and process.stdout.count("\n") == 151
    assert "from Python" in process.stderr and "from C" in process.stderr


def test_evaluate_prints_on_code_page_without_superscript_two():
    command = [*COMMAND, "evaluate", DEMO, "--targets", "sugar", "--method", "mean", "--jobs", "1"]
    assert b"RMSE" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1251"})
