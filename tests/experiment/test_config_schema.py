import numpy as np
import pytest
from sklearn.gaussian_process.kernels import RBF

from lwrdg_cli.datasets.catalogue import CATALOGUE
from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.config_schema import read_config
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.yaml_loader import MAX_CONFIG_BYTES
from lwrdg_cli.methods.registry import PAPER_METHODS
from lwrdg_cli.resources import CONFIG_DIRECTORY
from tests.experiment.support import plan_config, write_config

VALID_CONFIG = "datasets: [enb]\nmethods: [mean]\n"
RIDGE_CONFIG = "datasets: [enb]\nmethods: [{name: a, regressor: sklearn.linear_model.Ridge, %s}]"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.fixture
def load(tmp_path):
    def load_text(text, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
        return load_experiment(str(tmp_path / "mine.yaml"))

    return load_text


def list_names(entries):
    return [entry.name for entry in entries]


@pytest.mark.parametrize("path", sorted(CONFIG_DIRECTORY.glob("*.yaml")), ids=lambda path: path.name)
def test_read_config_accepts_shipped_configs(path):
    config = read_config(path)
    assert config.datasets and config.methods


def test_paper_config_has_18_datasets_22_methods_and_4_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    experiment = load_experiment("paper.yaml")
    assert list_names(experiment.datasets) == list(CATALOGUE)
    assert sorted(list_names(experiment.methods)) == sorted(PAPER_METHODS)
    assert [(table.published, table.added) for table in experiment.tables] == [(n, []) for n in (2, 3, 4, 5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("datasets: [enb]\nmetods: [mean]", "line 2: metods: unknown key; did you mean 'methods'"),
        ("methods: [mean]\ndatasets:\n- enb\n- yura", "line 4: .*did you mean 'jura'"),
        ("datasets: [enb]\nmethods: [lwrdg-erc-liner]", "did you mean 'lwrdg-erc-linear'"),
        ("datasets: [enb]\nmethods:\n- name: a\n  regresor: erc", "line 4: .*did you mean 'regressor'"),
        ("datasets: [enb]\nmethods: [{name: a, regressor: erk}]", "did you mean 'erc'"),
        (
            "datasets: [enb]\nmethods: [{name: a, regressor: st, weighting: distance, kernel: gaus}]",
            "'gauss'",
        ),
        ("datasets: [enb]\nmethods: [{name: a, regressor: st, tuning: {row: 3}}]", "did you mean 'rows'"),
        ("datasets: [enb]\nmethods: [{regressor: erc}]", "methods.name: this key is missing"),
        ("datasets: [enb]\nmethods: [{name: no, regressor: erc}]", "put it in quotes"),
        ("datasets: [enb]\nmethods: [{name: a, regressor: st, best_k_on_test: true}]", "a list for `k`"),
        ("datasets: [enb]\nmethods: [mean, {name: mean, regressor: st}]", "'mean' is already defined"),
        (
            "methods: [mean]\ndatasets: [{path: none.csv, targets: 1}]",
            "line 2: datasets.path: there is no file",
        ),
        ("methods: [mean]\ndatasets: [{path: mine.yaml, target: 1}]", "did you mean 'targets'"),
        ("methods: [mean]\ndatasets: [{path: mine.yaml, targets: 0}]", "datasets.targets: give .* names"),
        ("methods: [mean]\ndatasets: [{path: mine.yaml, targets: [NO, co]}]", "put it in quotes"),
        ("methods: [mean]\ndatasets: [{name: enb, evaluation: {fold: 2}}]", "did you mean 'folds'"),
        ("datasets: [enb]\nmethods: [{name: a, regressor: st, module_dir: x}]", "module_dir: unknown key"),
        (VALID_CONFIG + "evaluation: {fold: 5}", "line 3: .*did you mean 'folds'"),
        (VALID_CONFIG + "evaluation: {folds: 1}", "from 2 up, or leave-one-out"),
        (VALID_CONFIG + "evaluation: {folds: 5, holdout: 0.4}", "not both"),
        (VALID_CONFIG + "evaluation: {holdout: 40}", "holdout: this should be less than 1"),
        (VALID_CONFIG + "evaluation: {seed: []}", "evaluation.seed"),
        (VALID_CONFIG + "tables: [{name: t, groups: [[meen]]}]", "did you mean 'mean'"),
        (VALID_CONFIG + "methods: [knn]", "line 3: the key 'methods' occurs twice"),
        (VALID_CONFIG + "extends: tabel3.yaml", "line 3: .*did you mean 'table3.yaml'"),
        (VALID_CONFIG + "reuse: nowhere", "line 3: reuse: there is no directory"),
        (VALID_CONFIG + "1: 2", "line 3: .*unknown key"),
        ("datasets: [enb]", "has no methods"),
        ("", "is not a config"),
        ("datasets: [enb\nmethods: [mean]", "line 2: not valid YAML"),
        ("datasets:\n\t- enb", "line 2: not valid YAML"),
        (VALID_CONFIG + "reuse: !!python/name:os.getcwd", "not valid YAML"),
        (
            "methods: [mean]\ndatasets:\n- {name: slump, evaluation: {holdout: 0.8}}\n"
            "- {name: slump, evaluation: {holdout: 0.5}}",
            "line 4: datasets: the dataset 'slump' is listed twice.*give each entry its own `name`",
        ),
        (RIDGE_CONFIG % "sweep: {alpha: [1, '1']}", "'a alpha=1' is already defined"),
        (RIDGE_CONFIG % "sweep: {alpha: 1..100, tol: 1..100}", "methods.sweep: 10,000 comb.*limit of 1,000"),
        (RIDGE_CONFIG % "sweep: {alpha: 1..1000000000}", "methods.sweep: 1,000,000,000 values.*of 1,000"),
        (RIDGE_CONFIG % "sweep: {alpha: 1..1000}}, {name: b, regressor: st", "1,001 entries.*limit of 1,000"),
        (RIDGE_CONFIG % "weighting: distance, k: 1..99999", "methods.k: 99,999 values.*limit of 1,000"),
        ("methods: [knn]\ndatasets: [{name: enb, curve: 1..9999}]", "datasets.curve: 9,999 values"),
        (VALID_CONFIG + "evaluation: {seed: 1..1001}", "line 3: evaluation.seed: 1,001 values"),
        (
            "datasets: [rf1]\nmethods: [mean]\nevaluation: {seed: 1..1000, folds: leave-one-out}",
            "line 3: evaluation: 9,125,000 planned folds .*limit of 1,000,000",
        ),
        pytest.param(f"datasets: {['enb'] * 1001}", "datasets: 1,001 entries", id="many datasets"),
        pytest.param(VALID_CONFIG + f"extends: {['demo'] * 100}", "101 config files", id="many files"),
        pytest.param("#" * MAX_CONFIG_BYTES + "\n" + VALID_CONFIG, "the limit for a config", id="too long"),
        pytest.param(ALIAS_BOMB, "aliases expanded", id="aliases of aliases"),
        pytest.param("methods: &loop [*loop]", "aliases expanded", id="an alias of itself"),
        pytest.param("methods: " + "[" * 2000, "nested too deeply", id="too deep"),
    ],
)
def test_invalid_config_reports_location_and_fix_in_one_line(load, text, message):
    with pytest.raises(UserError, match=message) as error_info:
        load(text)
    assert "mine.yaml" in str(error_info.value) and "\n" not in str(error_info.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_accepts_windows_encodings_and_line_endings(load, encoding):
    experiment = load("datasets: enb\r\nmethods:\r\n- {name: café, regressor: st}\r\n", encoding)
    assert (list_names(experiment.datasets), list_names(experiment.methods)) == (["enb"], ["café"])


def test_config_parses_exponent_without_dot_as_number(load):
    text = (
        "datasets: [enb]\nmethods: [{name: a, regressor: sklearn.linear_model.Ridge, params: {alpha: 1e-3}}]"
    )
    assert load(text).methods[0].method.params == {"alpha": 0.001}


def test_config_supports_anchors(load):
    experiment = load("datasets: [enb]\nmethods: [&a {name: a, regressor: st, trees: 7}, {<<: *a, name: b}]")
    assert [(column.name, column.method.trees) for column in experiment.methods] == [("a", 7), ("b", 7)]


def test_extends_adds_datasets_and_methods_to_inherited_tables(load, tmp_path):
    write_config(tmp_path)
    experiment = load(
        "extends: table5.yaml\ndatasets: [{path: soil.csv, targets: 2}]\nmethods: [knn, global-erc]"
    )
    assert list_names(experiment.datasets) == [*CATALOGUE, "soil"]
    assert [(table.name, table.added) for table in experiment.tables] == [("table5", ["knn"])]


def test_config_paths_are_relative_to_their_file(load, tmp_path):
    (tmp_path / "base").mkdir()
    write_config(tmp_path / "base")
    experiment = load("extends: base/mine.yaml\nmethods: [knn]")
    assert (experiment.datasets[0].source.rows, experiment.datasets[0].folds.evaluation.folds) == (43, 3)


def test_extends_finds_shipped_config_of_same_name(tmp_path):
    (tmp_path / "table3.yaml").write_text("extends: table3.yaml\nmethods: [knn]")
    assert len(load_experiment(str(tmp_path / "table3.yaml")).methods) == 11


def test_extends_rejects_cycle(load, tmp_path):
    (tmp_path / "other.yaml").write_text("extends: mine.yaml")
    with pytest.raises(UserError, match="cycle"):
        load("extends: other.yaml")


def test_load_experiment_selects_datasets_and_suggests_name():
    assert list_names(load_experiment("table3", ["jura", "enb"]).datasets) == ["enb", "jura"]
    with pytest.raises(UserError, match="did you mean 'enb'"):
        load_experiment("table3.yaml", ["emb"])


def test_make_plan_rejects_weighted_model_without_sample_weights(tmp_path):
    method = {"name": "near", "regressor": "sklearn.neighbors.KNeighborsRegressor", "weighting": "distance"}
    with pytest.raises(UserError, match=r"method 'near': .*weight"):
        plan_config(write_config(tmp_path, [method]))


def test_read_config_limits_candidates_of_all_grids(load, monkeypatch):
    monkeypatch.setattr("lwrdg_cli.experiment.config_schema.MAX_TOTAL_CANDIDATES", 5)
    with pytest.raises(UserError, match="line 2: methods: 6 grid candidates in all exceed the limit of 5"):
        load(RIDGE_CONFIG % "sweep: {tol: [1, 2]}, grid: {alpha: [1, 2, 3]}")


def test_read_config_limits_combinations_of_dataset_and_seed(load, tmp_path):
    write_config(tmp_path)
    datasets = [{"name": f"soil{index}", "path": "soil.csv"} for index in range(21)]
    with pytest.raises(UserError, match=r"evaluation\.seed: 21,000 combinations .*limit of 20,000"):
        load(f"datasets: {datasets}\nevaluation: {{seed: 1..1000}}")


def test_extends_overrides_keys_of_catalogued_dataset(load):
    experiment = load("extends: curves.yaml\ndatasets: [{name: enb, curve: [3, 4]}, jura, jura]")
    assert {dataset.name: dataset.curve for dataset in experiment.datasets}["enb"] == (3, 4)


def test_dict_config_keeps_parameter_values():
    params = {"upper": np.inf, "lower": np.float32("-inf"), "text": "1e3", "by_index": {0: 1}}
    method = {"name": "a", "regressor": "sklearn.svm.SVR", "params": params | {"array": np.arange(2)}}
    [loaded] = load_experiment({"datasets": ("enb",), "methods": [method]}).methods
    assert loaded.method.params == params | {"array": [0, 1]}


def test_dict_config_error_names_key():
    with pytest.raises(UserError, match=r"^config\['methods'\]\[1\]\['trees'\]: .*at least 1"):
        load_experiment(
            {"datasets": "enb", "methods": ["mean", {"name": "a", "regressor": "st", "trees": 0}]}
        )


def test_dict_config_rejects_cycle():
    config = {"datasets": "enb"}
    config["methods"] = [config]
    with pytest.raises(UserError, match="nested too deeply"):
        load_experiment(config)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"params": {"kernel": RBF()}}, r"config\['methods'\]\[0\].*kernel"),
        ({"sweep": {"kernel": [RBF()]}}, r"config\['methods'\]\[0\].*kernel"),
        ({"timeout": -1}, "timeout must be a positive number of seconds, not -1"),
        ({"trees": 10**9}, "trees must be at most 10,?000"),
    ],
)
def test_dict_config_rejects_invalid_method_value(keys, message):
    method = {"name": "a", "regressor": "sklearn.gaussian_process.GaussianProcessRegressor"} | keys
    with pytest.raises(UserError, match=message):
        load_experiment({"datasets": "enb", "methods": [method]})
