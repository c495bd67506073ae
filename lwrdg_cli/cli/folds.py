"""`lwrdg folds`: a config's folds, for programs in other languages."""

from pathlib import Path

import click

from lwrdg_cli.cli.options import DIRECTORY, config_option, data_dir_option, datasets_option

_MAX_LINES = 20_000_000  # leave-one-out writes the square of the row count


@click.command()
@config_option
@datasets_option
@click.option("--out", type=DIRECTORY, required=True, help="The directory for the files.")
@data_dir_option
def folds(config: str, datasets: list[str], out: Path, data_dir: Path | None) -> None:
    """Write each dataset's folds as CSV, and print the files' paths.

    A line has a fold index, an index among the file's data rows (both from 0), and `train` or `test`.
    """
    from lwrdg_cli.experiment.config_schema import check_count, find_config, read_config
    from lwrdg_cli.experiment.external_predictions import build_folds_table, get_prediction_paths
    from lwrdg_cli.experiment.loading import load_datasets
    from lwrdg_cli.file_io import OutputDirectory, format_csv

    # Only the datasets are loaded, because the config's external predictions may not exist yet.
    splits = load_datasets(read_config(find_config(config)), datasets, data_dir)
    line_count = sum(sum(sizes) for split in splits for sizes in split.folds.sizes)
    check_count(line_count, "lines (rows x `folds` x `seed`, in all datasets)", _MAX_LINES)
    contents = {
        path.with_suffix(".folds.csv").name: format_csv(build_folds_table(split)).encode()
        for path, split in zip(get_prediction_paths(out, splits), splits, strict=True)
    }
    # Rewriting identical content loses nothing, even if the file is not in the list of generated files.
    changed_names = [
        name for name in contents if (out / name).exists() and (out / name).read_bytes() != contents[name]
    ]
    output_directory = OutputDirectory(out)
    output_directory.check_conflicts(changed_names, [])
    output_directory.write_files(contents)
    for name in contents:
        click.echo(out / name)
