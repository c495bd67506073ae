"""The options that several commands share, and methods by name."""

import csv
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lwrdg_cli.errors import UserError
from lwrdg_cli.file_io import expand_path

if TYPE_CHECKING:
    from lwrdg_cli.methods.spec import Method


class ExpandedPath(click.Path):
    """A path whose `~` is expanded. A shell leaves it in `--out=~/runs`, in quotes, and on Windows."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        """Expand `value`, and then check it as `click.Path` does."""
        path = expand_path(value)
        super().convert(path, param, ctx)
        return path


FILE = ExpandedPath(dir_okay=False)
DIRECTORY = ExpandedPath(file_okay=False)


def split_names(text: str) -> list[str]:
    """Split a list of names as a line of CSV, in which a name with a comma is quoted."""
    [names] = csv.reader([" ".join(text.split())], skipinitialspace=True)
    return [name.strip() for name in names if name.strip()]


def _parse_names(context: click.Context, option: click.Parameter, lists: tuple[str, ...]) -> list[str]:
    return [name for text in lists for name in split_names(text)]


def _validate_metric(context: click.Context, option: click.Parameter, name: str) -> str:
    from lwrdg_cli.experiment.results import METRICS
    from lwrdg_cli.models.parameters import validate_choice

    return validate_choice("--metric", name.lower(), METRICS)


def _parse_params(
    context: click.Context, option: click.Parameter, entries: tuple[str, ...]
) -> dict[str, Any]:
    """Parse each NAME=VALUE, with the value in YAML as in a config."""
    params = {}
    for entry in entries:
        import yaml

        from lwrdg_cli.experiment.yaml_loader import ConfigLoader

        name, _, text = map(str.strip, entry.partition("="))
        if not (name and text):
            raise UserError(f"--param {entry!r} is invalid; write NAME=VALUE, such as k=20")
        if name in params:
            raise UserError(f"--param {name} is given twice; give it once")
        try:
            params[name] = None if text == "None" else yaml.load(text, ConfigLoader)
        except yaml.YAMLError, ValueError, RecursionError:
            raise UserError(
                f"--param {entry!r} has an invalid value; write a number, a name, or a list such as [10,20]"
            ) from None
    return params


def make_names_option(name: str, help: str) -> Callable[[Any], Any]:
    """Return a repeatable option whose values are comma-separated names."""
    return click.option(name, multiple=True, callback=_parse_names, metavar="A,B", help=help)


_READ_OPTIONS = [
    click.option(
        "--encoding", metavar="NAME", help="The text encoding, such as cp1252.  [default: detected]"
    ),
    click.option("--delimiter", metavar="CHARACTER", help="A character, tab or space.  [default: detected]"),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal separator.  [default: detected]"
    ),
]
_COLUMN_OPTIONS = [
    make_names_option("--targets", "The columns to predict, or how many last ones."),
    make_names_option("--ignore", "Columns not to learn from."),
    click.option("--time", metavar="COLUMN", help="The column that orders the rows in time."),
    click.option(
        "--group", metavar="COLUMN", help="The column whose rows belong together, such as a patient."
    ),
    make_names_option("--nominal", "Columns of categories, whatever they look like."),
    make_names_option("--numeric", "Columns of numbers, whatever they look like."),
    click.option("--missing", multiple=True, metavar="VALUE", help="A value that means missing; repeat it."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="For dates like 01/02/2024."),
    click.option(
        "--date-format",
        multiple=True,
        metavar="[COLUMN=]FORMAT",
        help="A strptime format such as %d%m%y, or unix or excel; repeat it.",
    ),
]


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the arguments `encoding`, `delimiter` and `decimal`."""
    for option in reversed(_READ_OPTIONS):
        command = option(command)
    return command


def add_column_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` one argument, `options`, for all the options that say how to read a table."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        from lwrdg_cli.datasets import ColumnOptions

        values = {field.name: arguments.pop(field.name) for field in fields(ColumnOptions)}
        command(options=ColumnOptions(values.pop("targets") or None, **values), **arguments)

    decorated = add_read_options(run_command)
    for option in reversed(_COLUMN_OPTIONS):
        decorated = option(decorated)
    return decorated


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Keep a model's logs out of the result. C code bypasses `sys.stdout`, so redirect the descriptor too."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)  # C buffers output to a file
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


jobs_option = click.option(
    "--jobs", type=click.IntRange(min=1), metavar="N", help="The cores to use.  [default: all]"
)
param_option = click.option(
    "--param",
    "params",
    multiple=True,
    callback=_parse_params,
    metavar="NAME=VALUE",
    help="A parameter of --method, such as k=20; repeat it.",
)
config_option = click.option(
    "--config", required=True, metavar="FILE", help="A path, or a shipped config such as demo.yaml."
)
datasets_option = make_names_option("--datasets", "Only these of the config's datasets.")
metric_option = click.option(
    "--metric",
    default="arrmse",
    show_default=True,
    callback=_validate_metric,
    metavar="NAME",
    help="The tables' metric: arrmse, pooled, rmse, mae or r2.",
)
per_target_option = click.option("--per-target", is_flag=True, help="Add tables with a row for each target.")
posthoc_option = click.option(
    "--posthoc",
    type=click.Choice(["wilcoxon", "nemenyi", "bayesian"]),
    help="The test of all pairs.  [default: wilcoxon]",
)
rope_option = click.option(
    "--rope",
    type=float,
    help="With --posthoc bayesian, the largest difference that counts as equivalent.  [default: 0.01]",
)
data_dir_option = click.option(
    "--data-dir",
    type=DIRECTORY,
    envvar="LWRDG_DATA_DIR",
    show_envvar=True,
    help="Holds the 18 datasets.  [default: your cache directory]",
)


def resolve_method(name: str, params: dict[str, Any] | None = None) -> Method:
    """Return the method of `--method` and `--param`. Raise UserError now if its estimator is unusable."""
    from lwrdg_cli.methods.spec import create_method

    method = create_method(name, params or {})
    if params or method.import_paths:
        from lwrdg_cli.methods.factory import build_estimator

        build_estimator(method, seed=1, n_jobs=1)
    return method
