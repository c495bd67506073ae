import pandas as pd
import pytest

from lwrdg_cli import load_dataset
from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.datasets.catalogue import CATALOGUE
from lwrdg_cli.resources import DATA_DIRECTORY
from tests.commands import invoke_cli
from tests.datasets.support import get_read_error


@pytest.mark.parametrize("entry", CATALOGUE.values(), ids=CATALOGUE)
def test_load_dataset_matches_catalogued_size(data_dir, entry):
    X, Y = load_dataset(entry.name, data_dir)
    assert (X.shape, Y.shape) == ((entry.row_count, entry.input_count), (entry.row_count, entry.target_count))
    assert Y.notna().all(axis=None)
    assert X.isna().any(axis=None) == entry.has_missing_inputs


def test_load_dataset_keeps_declared_category_order(data_dir):
    X, _ = load_dataset("sf1", data_dir)
    assert all(isinstance(dtype, pd.CategoricalDtype) for dtype in X.dtypes)
    assert X["largest_spot_size"].cat.categories.tolist() == list("XRSAHK")


def test_data_list_shows_file_states(tmp_path):
    (tmp_path / "enb.arff").write_text("edited")
    _, *lines = invoke_cli("data", "list", "--data-dir", tmp_path).stdout.splitlines()
    assert len(lines) == 18
    assert lines[0].split()[:5] == ["andro", "49", "30", "6", "absent"]
    assert lines[4].split()[:5] == ["enb", "768", "8", "2", "differs"]


def test_data_fetch_suggests_close_name(tmp_path):
    assert "did you mean 'jura'" in get_read_error("data", "fetch", "jurra", "--data-dir", tmp_path)


def test_demo_dataset_has_nominal_and_missing_inputs():
    demo = read_dataset(DATA_DIRECTORY / "demo.arff", ColumnOptions(3))
    assert demo.targets.shape == (150, 3)
    assert demo.inputs["soil"].nunique() == 3
    assert demo.inputs.isna().any(axis=None)
