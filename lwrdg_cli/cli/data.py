"""`lwrdg data`: the paper's datasets."""

import logging
from pathlib import Path

import click

from lwrdg_cli.cli.options import data_dir_option

_logger = logging.getLogger(__name__)


@click.group()
def data() -> None:
    """List or fetch the paper's 18 datasets."""


@data.command("list")
@data_dir_option
def list_datasets(data_dir: Path | None) -> None:
    """Show each dataset's size and source, and whether its file is here."""
    from lwrdg_cli.datasets.catalogue import CATALOGUE, get_data_directory, get_dataset_path, is_intact

    format_row = "{:8}{:>6}{:>8}{:>9}  {:9}{}".format
    click.echo(format_row("name", "rows", "inputs", "targets", "file", "source"))
    for name, entry in CATALOGUE.items():
        path = get_dataset_path(name, data_dir)
        state = "absent" if not path.exists() else "present" if is_intact(name, path) else "differs"
        click.echo(
            format_row(name, entry.row_count, entry.input_count, entry.target_count, state, entry.source)
        )
    _logger.info("The data directory is %s", get_data_directory(data_dir))


@data.command("fetch")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@data_dir_option
def fetch_datasets(names: tuple[str, ...], data_dir: Path | None) -> None:
    """Download these datasets, or all, check them and print their paths."""
    from lwrdg_cli.datasets.catalogue import CATALOGUE, fetch_dataset, get_catalogue_entry

    for entry in [get_catalogue_entry(name) for name in names or CATALOGUE]:
        click.echo(fetch_dataset(entry.name, data_dir))
