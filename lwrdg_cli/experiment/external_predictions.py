"""Exchange with other programs: export the folds, and score their external predictions as a method."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from lwrdg_cli.datasets.metadata import require_column
from lwrdg_cli.datasets.number_parser import parse_numbers
from lwrdg_cli.datasets.readers import read_table
from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.definition import FoldKey, SplitDataset
from lwrdg_cli.experiment.result_store import FoldResult
from lwrdg_cli.file_io import make_file_names
from lwrdg_cli.metrics import mask_untrained_targets, sum_baseline_errors


def build_folds_table(dataset: SplitDataset) -> pd.DataFrame:
    """Return one record per row and fold, with the training rows in the order that the methods receive."""
    rows = dataset.source.load_values().source_rows
    return pd.concat(
        pd.DataFrame({"fold": fold_index, "row": rows[part], "set": name})
        for fold_index, fold in enumerate(dataset.folds)
        for name, part in fold._asdict().items()
    )


def get_prediction_paths(directory: Path, datasets: Sequence[SplitDataset]) -> list[Path]:
    """Return the path of each dataset's predictions in `directory`."""
    return [
        directory / f"{stem}.csv" for stem in make_file_names(dataset.name for dataset in datasets).values()
    ]


def score_external_predictions(path: Path, dataset: SplitDataset) -> list[FoldResult]:
    """Score a file that has a prediction for each test row, and for no other."""
    if not path.is_file():
        raise UserError(f"there is no file {path}: save the predictions for {dataset.name} there")
    loaded = dataset.source.load_values()
    names = ["row", *loaded.targets]
    table = read_table(path, expected_names=names, keep_all_rows=True)
    values = pd.DataFrame(
        np.column_stack([parse_numbers(table[require_column(table, name)]) for name in names])
    )
    rows, folds = values.pop(0), list(dataset.folds)
    expected_rows = loaded.source_rows[np.concatenate([fold.test for fold in folds])]
    for is_invalid, cause in (
        (rows.isna() | ~np.isfinite(values).all(axis=1), "a value is missing: give a number for each"),
        (
            ~rows.isin(expected_rows),
            "this row is no test row: rows count from 0, as in the file of `lwrdg folds`",
        ),
        (rows.duplicated(), "this row has a prediction already: give one, from the fold that tests it"),
    ):
        if is_invalid.any():
            raise UserError(f"{path}, line {table.index[is_invalid.argmax()]}: {cause}")
    if len(absent_rows := np.setdiff1d(expected_rows, rows)):
        raise UserError(
            f"{path} lacks {len(absent_rows):,} of the test rows, first row {absent_rows[0]}: add them"
        )
    predictions, targets = values.set_axis(rows.astype(int)).sort_index(), loaded.targets.to_numpy()
    cache_key = f"outside-{hashlib.sha256(predictions.to_numpy().tobytes()).hexdigest()[:16]}"
    return [
        FoldResult.from_predictions(
            FoldKey.from_parts(dataset.cache_key, cache_key, fold_index),
            predictions.loc[loaded.source_rows[test]].to_numpy(),
            mask_untrained_targets(targets[test], targets[train]),
            sum_baseline_errors(targets[test], targets[train]),
            k=None,
            task="",
            seconds=0.0,
        )
        for fold_index, (train, test) in enumerate(folds)
    ]
