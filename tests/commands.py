"""The command line, run in this process."""

from contextlib import chdir

from click.testing import CliRunner

from lwrdg_cli.cli import main


def invoke_cli(*arguments, working_directory="."):
    with chdir(working_directory):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
