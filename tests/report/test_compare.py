import json
import re

import pandas as pd
import pytest

from lwrdg_cli import compare
from lwrdg_cli.report.compare import compare_scores
from lwrdg_cli.report.score_reader import ScoreOptions
from lwrdg_cli.resources import DATA_DIRECTORY
from tests.commands import invoke_cli
from tests.report.support import get_words_after, make_synthetic_run, make_synthetic_scores, read_csv_rows

SCORES = make_synthetic_scores().round(4).rename_axis("dataset")
LONG = SCORES.reset_index().melt("dataset", var_name="method", value_name="score")
FOLDS = pd.concat(LONG.assign(fold=fold, score=LONG["score"] + (fold - 1) / 100) for fold in range(3))


def write_published_table(directory, table):
    scores = pd.read_csv(DATA_DIRECTORY / "published.csv")
    scores[scores["table"] == table].to_csv(directory / "published.csv", index=False)
    return directory / "published.csv"


def run_compare(path, *options):
    """Return the output without its title, which is the file's name."""
    result = invoke_cli("compare", path, *options)
    assert result.exit_code == 0, result.stderr
    return result.stdout.partition("\n")[2]


@pytest.fixture
def clean_path(tmp_path):
    SCORES.to_csv(tmp_path / "clean.csv")
    return tmp_path / "clean.csv"


def test_compare_reproduces_ranks_and_friedman_statistics_of_table_2(tmp_path):
    text = run_compare(write_published_table(tmp_path, 2))
    ranks = "2.833 3.028 2.583 3.306 3.250 2.611 2.750 2.833 3.639 3.167"
    assert get_words_after("Average rank", text) == [ranks.split()]
    assert get_words_after("lwrdg-sst", text)[0][2:5] == ["2.578", "0.631", "3.387"]
    assert get_words_after("lwrdg-erc", text)[0][2:5] == ["4.878", "0.300", "5.075"]


def test_methods_option_selects_half_of_table_2(tmp_path):
    methods = ",".join(
        f"lwrdg-erc-{kernel}" for kernel in ("linear", "epanechnikov", "tricube", "inverse", "gauss")
    )
    text = run_compare(write_published_table(tmp_path, 2), "--methods", methods)
    assert get_words_after("all 5 methods", text)[0][:4] == ["18", "4", "4.878", "0.300"]


@pytest.mark.parametrize(
    ("table", "p_values"),
    [(3, "0.001 0.002 0.001 < 0.001 < 0.001"), (4, "0.002 0.002 0.011 0.001 0.005"), (5, "0.002 0.032")],
)
def test_compare_reproduces_published_wilcoxon_p_values(tmp_path, table, p_values):
    assert get_words_after("p, paper's form", run_compare(write_published_table(tmp_path, table))) == [
        p_values.split()
    ]


def test_local_against_global_erc_is_not_significant_two_sided(tmp_path):
    text = run_compare(write_published_table(tmp_path, 5), "--pair", "lwrdg-erc-linear,global-erc")
    assert get_words_after("lwrdg-erc-linear", text)[0][-3:] == ["0.032", "0.067", "0.067"]


WRITERS = {
    "long.csv": lambda path: LONG.to_csv(path, index=False),
    "indexed.csv": lambda path: LONG.rename(columns={"score": "aRRMSE"}).assign(note="x").to_csv(path),
    "unnamed.csv": lambda path: SCORES.rename_axis(None).to_csv(path),
    "numbered.csv": lambda path: SCORES.rename_axis("name").reset_index().to_csv(path),
    "transposed.csv": lambda path: SCORES.T.rename_axis("Method").to_csv(path),
    "german.csv": lambda path: SCORES.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig"),
    "unicode.txt": lambda path: SCORES.to_csv(path, sep="\t", encoding="utf-16"),
    "book.xlsx": lambda path: SCORES.to_excel(path),
    "tool.csv": lambda path: (
        LONG.set_axis(["task.id", "learner.id", "mmce"], axis=1)
        .assign(fit_time=1.5, mmce_sd=0.1)
        .to_csv(path, index=False)
    ),
    "unknown names.csv": lambda path: LONG.set_axis(["Daten", "Verfahren", "Wert"], axis=1).to_csv(path),
    "folds.csv": lambda path: FOLDS.assign(task=[f"t{n}" for n in range(63)]).iloc[:, ::-1].to_csv(path),
    "wide folds.csv": lambda path: (
        FOLDS.set_index(["dataset", "fold", "method"])["score"].unstack().to_csv(path)
    ),
    "pandas' mean and std.csv": lambda path: (
        FOLDS.set_index(["dataset", "fold", "method"])["score"]
        .unstack()
        .groupby("dataset")
        .agg(["mean", "std"])
        .round(4)
        .to_csv(path)
    ),
    "deviations.csv": lambda path: SCORES.map(lambda score: f"{score}(0.01)").to_csv(path),
    "marked.csv": lambda path: SCORES.map(lambda score: rf"$\textbf{{{score}}} \pm 0.1$").to_csv(path),
    "std twice.csv": lambda path: (
        SCORES.assign(x=0.1, y=0.2)[[*"axbyc"]].rename(columns={"x": "std", "y": "std"}).to_csv(path)
    ),
    "rows of std.csv": lambda path: pd.concat({"mean": SCORES, "std": SCORES / 9}, names=["stat"]).to_csv(
        path
    ),
    "groups.xlsx": lambda path: pd.concat({"small": SCORES[:3], "large": SCORES[3:]}).to_excel(path),
    "groups.csv": lambda path: (
        pd.concat([SCORES, SCORES.agg(["mean"])])
        .set_axis(
            pd.MultiIndex.from_arrays([["small", "", "", "large", "", "", "", "Mean"], [*SCORES.index, ""]])
        )
        .to_csv(path)
    ),
    "described.csv": lambda path: SCORES.assign(Average=SCORES.mean(axis=1), Winner="a", n_features=9).to_csv(
        path
    ),
    "margins in German.csv": lambda path: (
        pd.concat([SCORES, SCORES.agg(["mean"]).set_axis(["Mittel"])])
        .assign(Mittel=lambda table: table.mean(axis=1))
        .round(4)
        .to_csv(path)
    ),
    "transposed with margins.csv": lambda path: (
        SCORES.T.assign(Mean=SCORES.mean(), Rank=[1, 2, 3]).rename_axis("Algorithm").to_csv(path)
    ),
    "footer.csv": lambda path: path.write_text(
        pd.concat([SCORES, SCORES.agg(["mean"]).round(4)]).to_csv() + "Ave. rank,1,2,3\np-value,<.01,,\n"
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_compare_reads_every_layout_identically(tmp_path, clean_path, name):
    WRITERS[name](tmp_path / name)
    assert run_compare(tmp_path / name) == run_compare(clean_path)


def test_compare_joins_files_and_run_directory(tmp_path, clean_path):
    make_synthetic_run(tmp_path / "run", SCORES[["a", "b"]])
    SCORES[["c"]].to_csv(tmp_path / "mine.csv")
    assert run_compare(tmp_path / "run", tmp_path / "mine.csv") == run_compare(clean_path)


def test_compare_matches_datasets_in_any_letter_case(tmp_path, clean_path):
    SCORES[["a", "b"]].to_csv(tmp_path / "ours.csv")
    SCORES[["c"]].rename(index=str.upper).to_csv(tmp_path / "user_files.csv")
    assert run_compare(tmp_path / "ours.csv", tmp_path / "user_files.csv") == run_compare(clean_path)


@pytest.mark.parametrize(
    "frame", [SCORES, SCORES.rename_axis(None), LONG, FOLDS, SCORES.T.rename_axis("model")]
)
def test_compare_scores_reads_dataframe_like_file(frame):
    pd.testing.assert_frame_equal(compare_scores([frame]).scores.table, SCORES.rename_axis(None))


def test_method_named_mean_is_ranked():
    assert "mean" in compare_scores([SCORES.assign(mean=1.0)]).scores.table
    assert "mean" in compare_scores([SCORES.assign(mean=1.0).T.rename_axis("method")]).scores.table


def test_two_label_columns_name_dataset_together():
    frame = pd.concat({"y1": SCORES, "y2": SCORES + 1}, names=["target"]).swaplevel()
    assert compare_scores([frame]).scores.datasets[::7] == ["set0 / y1", "set0 / y2"]


def test_score_option_selects_column_or_metric():
    metric_rows = pd.concat({"rmse": SCORES + 1, "mae": SCORES}, names=["metric"])
    for frame in (metric_rows, LONG.assign(mae=LONG["score"], score=1.5)):
        assert (
            compare_scores([frame], ScoreOptions(score="MAE")).scores.table.to_numpy().tolist()
            == SCORES.to_numpy().tolist()
        )


def test_seeds_are_averaged_and_failed_seed_makes_score_missing():
    seeds = FOLDS.rename(columns={"fold": "seed"}).reset_index(drop=True)
    seeds.loc[0, "score"] = None
    scores = compare_scores([seeds]).scores
    assert scores.table.isna().sum().tolist() == [1, 0, 0]
    assert (
        scores.format_cell("set1", "a", scores.table.at["set1", "a"])
        == f"{SCORES.at['set1', 'a']:.3f} ± 0.010"
    )


def test_seed_rows_of_run_count_as_one_dataset(tmp_path):
    rows = pd.concat(
        SCORES.rename(index=f"{{}} (seed {seed})".format)[["a", "b"]] + seed / 100 for seed in range(3)
    )
    SCORES[["c"]].to_csv(tmp_path / "mine.csv")
    scores = compare_scores([make_synthetic_run(tmp_path / "run", rows), tmp_path / "mine.csv"]).scores
    assert scores.datasets == list(SCORES.index)
    assert scores.table["a"].tolist() == pytest.approx(SCORES["a"] + 0.01)
    assert scores.deviations["b"].tolist() == pytest.approx([0.01] * 7)


def test_compare_rejects_mixed_protocols_by_default(tmp_path):
    for name, method, folds in (("two", "mean", 2), ("three", "least-squares", 3), ("also", "knn", 2)):
        dataset = f"{{name: demo, path: '{DATA_DIRECTORY / 'demo.arff'}', targets: 3}}"
        config = f"datasets: [{dataset}]\nmethods: [{method}]\nevaluation: {{folds: {folds}}}\n"
        (tmp_path / "config.yaml").write_text(config)
        assert (
            invoke_cli(
                "run", "--config", "config.yaml", "--out", name, "--jobs", 1, working_directory=tmp_path
            ).exit_code
            == 0
        )
    for is_format_1 in (False, True):
        if is_format_1:
            manifest = json.loads((tmp_path / "two/manifest.json").read_text())
            del manifest["datasets"]["demo"]["protocol"], manifest["evaluation"]["split"]
            (tmp_path / "two/manifest.json").write_text(json.dumps(manifest))
        message = invoke_cli("compare", tmp_path / "two/scores.csv", tmp_path / "three").stderr
        assert re.search("demo was scored on 2-folds.* but on 3-folds.* --mix-protocols", message)
        assert "least-squares" in run_compare(tmp_path / "two", tmp_path / "three", "--mix-protocols")
        assert "knn" in run_compare(tmp_path / "two", tmp_path / "also")


def test_compare_reads_its_output_table(tmp_path):
    scores = SCORES.round(3).rename(columns={"a": "=a"}, index={"set0": "-0"})
    scores.iloc[2, 1] = None
    scores.to_csv(tmp_path / "in.csv")
    assert run_compare(tmp_path / "in.csv", "--out", tmp_path / "out") == run_compare(
        tmp_path / "out/table.csv"
    )


def test_higher_is_better_reverses_ranks_but_not_difference(clean_path):
    text = run_compare(clean_path, "--higher-is-better", "--pair", "c,a")
    assert get_words_after("Average rank", text)[0][0] > get_words_after("Average rank", text)[0][2]
    assert get_words_after("set0", text)[0][2].endswith("*")
    _, won, _, lost, median, *_, p, _ = get_words_after("c", text)[0]
    assert (won, lost, median) == ("7", "0", f"{(SCORES['c'] - SCORES['a']).median():+.3f}")
    assert float(p) < 0.05


def test_pair_option_sets_tested_direction(clean_path):
    (row,) = get_words_after("c", run_compare(clean_path, "--methods", "a,c", "--pair", "C,A"))
    assert row[:4] == ["a", "0", "0", "7"]


def test_unselected_column_causes_no_error(tmp_path, clean_path):
    SCORES.assign(remark="fine").to_csv(tmp_path / "in.csv")
    assert run_compare(tmp_path / "in.csv", "--methods", "a,b,c") == run_compare(clean_path)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            "dataset,a,b\nx,1,2\ny,oops,3\n",
            [],
            "line 3: column 'a' holds 'oops'; enter a number, or leave it empty",
        ),
        ("dataset,a,b\nx,1,2\nx,1,3\n", [], "line 3: b on x is 3.0, but 2.0 in"),
        ("dataset,a,b\nx,1,2\n,1,3\ny,1,2\n", [], "line 3: a score has no dataset"),
        ("dataset,a,b\nx,inf,2\n", [], "line 2: column 'a' is infinite"),
        ("dataset,a,b\nx,?,?\n", [], "holds no scores"),
        ("dataset,note\nx,fine\ny,good\n", [], "expected a column of scores for each method"),
        ("noise,a,b\n0.01,5.2,5.1\n0.02,6.4,6.3\n", [], "--dataset-column 'noise', or list all methods"),
        ("u,v,cost\nx,a,1.5\nx,b,2.5\ny,a,1.2\ny,b,2.1\n", [], "--dataset-column and --method-column"),
        ("dataset,v,rmse,mae\nx,a,2,1\nx,b,3,2\ny,a,2,1\ny,b,4,3\n", [], "could name datasets or methods"),
        ("dataset,a,b\nx,-1.5,-2.5\n", [], "no score is positive (the first is -1.5)"),
        ("dataset,model,test_score\nx,a,0.9\n", [], "add --higher-is-better"),
        ("dataset,a,b\nx,1,2\n", ["--dataset-column", "datset"], "did you mean 'dataset'?"),
        ("d,a\nx,1\n", ["--dataset-column", "d", "--method-column", "d"], "are both 'd'"),
        ("dataset,method,note\nx,a,fine\n", [], "no column holds scores"),
        ("dataset,method,rmse,mae\nx,a,1,2\n", [], "'rmse' or 'mae'; name it with --score"),
        ("dataset,metric,a,b\nx,rmse,1,2\nx,mae,1,2\n", [], "rmse, mae; choose one with --score"),
        ("task,model,test_accuracy\nx,a,0.9\n", [], "add --higher-is-better, or --lower-is-better"),
        ("task,a_auc,b_auc\nx,0.9,0.8\n", [], "add --higher-is-better"),
        ("task,model,RMSE\nx,a,0.9\n", ["--higher-is-better"], "'RMSE' is better when lower"),
        ("dataset,method,score,arrmse\nx,a,1,2\n", [], "'score' or 'arrmse'"),
        ("dataset,knn,b\nx,1,2\n", ["--methods", "kn,b"], "did you mean 'knn'?"),
        ("dataset,a,b\nx,1,2\n", ["--pair", "a"], "not two methods"),
        ("dataset,a,b\nx,1,2\n", ["--pair", "a,a"], "twice"),
        ("", [], "empty"),
    ],
)
def test_compare_rejects_invalid_input(tmp_path, content, options, message):
    (tmp_path / "in.csv").write_text(content)
    result = invoke_cli("compare", tmp_path / "in.csv", *options)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_out_overwrites_only_generated_files(tmp_path, clean_path):
    SCORES.to_csv(tmp_path / "table.csv")
    assert "would overwrite" in invoke_cli("compare", clean_path, "--out", tmp_path).stderr
    assert read_csv_rows(tmp_path / "table.csv")[0][0] == "dataset"
    for _ in range(2):
        run_compare(clean_path, "--out", tmp_path / "out")
    assert (
        "would overwrite"
        in invoke_cli("compare", tmp_path / "out/table.csv", "--out", tmp_path / "out").stderr
    )


def assert_reads_scores(sources, expected=SCORES, **options):
    table = compare_scores(sources, ScoreOptions(**options)).scores.table
    pd.testing.assert_frame_equal(table, expected.rename_axis(None), check_dtype=False)


@pytest.mark.parametrize("scores", [SCORES, (SCORES * 1000).round().astype(int)])
def test_table_without_dataset_column_ranks_every_column(tmp_path, scores):
    scores.to_csv(tmp_path / "in.csv", index=False)
    assert_reads_scores([tmp_path / "in.csv"], scores.set_axis([f"row {row}" for row in range(1, 8)]))


@pytest.mark.parametrize("ids", [range(1, 8), [31, 37, 44, 1464, 50, 54, 151]])
def test_integer_ids_name_datasets(ids):
    frame = SCORES.set_axis(ids).rename_axis("openml").reset_index()
    assert_reads_scores([frame], SCORES.set_axis(list(map(str, ids))))


def test_negated_scores_are_ranked_with_explicit_direction(tmp_path, clean_path):
    (-SCORES).to_csv(tmp_path / "in.csv")
    negated_text = run_compare(tmp_path / "in.csv", "--higher-is-better")
    assert get_words_after("Average rank", negated_text) == get_words_after(
        "Average rank", run_compare(clean_path)
    )


METHOD_FILE_LAYOUTS = {
    "resamples": lambda folds: folds.pivot(index="dataset", columns="fold", values="score").rename_axis(
        "Resamples:"
    ),
    "fold columns": lambda folds: folds.pivot(index="dataset", columns="fold", values="score").add_prefix(
        "fold_"
    ),
    "fold rows": lambda folds: folds.set_index(["dataset", "fold"])["score"].rename("rmse"),
    "one column": lambda folds: folds.groupby("dataset")["score"].mean().rename("Fehler"),
}


@pytest.mark.parametrize("layout", METHOD_FILE_LAYOUTS)
@pytest.mark.parametrize("template", ["{}_rmse.csv", "{}/results.csv"])
def test_file_per_method_is_named_by_path(tmp_path, layout, template):
    paths = [tmp_path / template.format(method) for method in SCORES]
    for path, (_, folds) in zip(paths, FOLDS.groupby("method"), strict=True):
        path.parent.mkdir(exist_ok=True)
        METHOD_FILE_LAYOUTS[layout](folds).to_csv(path)
    assert_reads_scores(paths)


def test_file_per_dataset_is_named_by_path(tmp_path):
    for dataset, scores in LONG.groupby("dataset"):
        scores[["method", "score"]].to_csv(tmp_path / f"{dataset}.csv", index=False)
    assert_reads_scores(sorted(tmp_path.iterdir()))


@pytest.mark.parametrize("name", ["Average", "total", "max cut", "p-median", "learning to rank"])
@pytest.mark.parametrize("last_score", [0.4, None])
def test_dataset_with_summary_name_is_kept(name, last_score):
    scores = SCORES.rename(index={"set6": name})
    scores.loc[name, "c"] = last_score
    assert_reads_scores([scores], scores)


@pytest.mark.parametrize("name", ["best", "b_std", "rank", "gain", "split", "model", "n_beats"])
def test_method_with_reserved_name_is_kept(name):
    scores = SCORES.rename(columns={"c": name})
    assert_reads_scores([scores], scores)


def test_group_subtotals_are_excluded():
    groups = [pd.concat([group, group.agg(["mean"])]) for group in (SCORES[:3], SCORES[3:])]
    assert_reads_scores([pd.concat(groups)])


def test_column_and_read_options_override_inference(tmp_path, clean_path):
    path = tmp_path / "in.csv"
    LONG.set_axis(["набор", "метод", "ошибка"], axis=1).to_csv(
        path, sep="|", decimal=",", encoding="cp1251", index=False
    )
    options = {
        "dataset_column": "набор",
        "method_column": "метод",
        "encoding": "cp1251",
        "delimiter": "|",
        "decimal": ",",
    }
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run_compare(path, *arguments) == run_compare(clean_path)
    swapped = options | {"dataset_column": "метод", "method_column": "набор"}
    assert compare(path, **swapped).scores.to_numpy().tolist() == SCORES.T.to_numpy().tolist()


@pytest.mark.parametrize("methods", [["a"], ["a", "b", "c"]])
def test_mean_baseline_is_kept_in_long_table(methods):
    scores = SCORES[methods].assign(mean=1.0)
    assert_reads_scores([scores.reset_index().melt("dataset", var_name="method", value_name="score")], scores)


def test_rounded_mean_of_integer_scores_is_excluded():
    scores = (SCORES * 1000).round()
    footer = pd.DataFrame(
        {"Average": scores.mean().round(), "Mean rank": scores.rank(axis=1).mean().round(2)}
    )
    assert_reads_scores([pd.concat([scores, footer.T])], scores)
