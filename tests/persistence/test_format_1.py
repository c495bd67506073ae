"""Files of format 1 must predict the same in every release. If one fails, fix the code, not the file."""

from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from lwrdg_cli import load_model
from lwrdg_cli.persistence import STORED_TYPES
from tests.persistence.support import list_stored_fields
from tests.persistence.write_fixtures import CASES, DIRECTORY, LEVEL


@pytest.mark.parametrize("name", CASES)
def test_fixture_predicts_expected_values(name, caplog):
    model = load_model(DIRECTORY / f"{name}.lwrdg", allow_imports=["sklearn.linear_model.Ridge"], n_jobs=1)
    predictions = model.predict(DIRECTORY / f"{name}.csv", LEVEL)
    expected = pd.read_csv(DIRECTORY / f"{name}.csv").filter(regex=r"^y\d")
    assert_frame_equal(predictions, expected, rtol=1e-6, atol=1e-6)
    assert "differs" not in caplog.text


def test_fixtures_hold_every_stored_type():
    type_names = {
        type_name for name in CASES for type_name in list_stored_fields(DIRECTORY / f"{name}.lwrdg")
    }
    assert type_names == STORED_TYPES.keys()


def test_docs_describe_every_stored_type():
    page = (Path(__file__).parents[2] / "docs/predict.md").read_text("utf-8")
    assert [name for name in STORED_TYPES if f"`{name}`" not in page] == []
