"""The paper's datasets by name, and anyone's table from a file."""

from pathlib import Path

import numpy as np
import pandas as pd

from lwrdg_cli.datasets.catalogue import fetch_dataset, get_catalogue_entry
from lwrdg_cli.datasets.dataset import Dataset, NewRows, read_dataset
from lwrdg_cli.datasets.options import ColumnOptions
from lwrdg_cli.datasets.readers import read_table

__all__ = ["ColumnOptions", "Dataset", "NewRows", "load_catalogued", "load_dataset", "read_dataset"]


def load_catalogued(name: str, data_dir: Path | str | None = None) -> Dataset:
    """Load one of the paper's datasets as its file declares it. Download it if it is absent."""
    table = read_table(fetch_dataset(name, data_dir), ColumnOptions(encoding="utf-8"))
    values = pd.DataFrame(dict(table.reset_index(drop=True).items()))  # without the metadata
    count = get_catalogue_entry(name).input_count
    return Dataset(values.iloc[:, :count], values.iloc[:, count:], np.arange(len(table)), table.index.values)


def load_dataset(name: str, data_dir: Path | str | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Load one of the paper's 18 datasets, and download it first if it is absent.

    Parameters
    ----------
    name : str
        The dataset's name, such as ``"enb"``. ``lwrdg data list`` shows them all.
    data_dir : path-like, default=None
        The directory of the ARFF files. None means ``LWRDG_DATA_DIR`` or, without it, the user's cache.

    Returns
    -------
    X : DataFrame of shape (n_samples, n_features)
        The inputs. Nominal columns are categoricals, and a missing value is NaN.
    Y : DataFrame of shape (n_samples, n_targets)
        The targets.

    Raises
    ------
    ValueError
        If the name is unknown, the download fails, or the file's checksum is not the catalogue's.

    Examples
    --------
    >>> from lwrdg_cli import load_dataset
    >>> X, Y = load_dataset("enb")
    >>> X.shape, Y.shape
    ((768, 8), (768, 2))
    """
    dataset = load_catalogued(name, data_dir)
    dataset.inputs.attrs["catalogue_name"] = name  # estimators then keep the inner folds of a run
    return dataset.inputs, dataset.targets
