"""The `lwrdg` command. Subcommand NAME is the function NAME in the module `cli.NAME`."""

import atexit
import gc
import io
import logging
import sys
from importlib import import_module
from typing import Any

import click

from lwrdg_cli.errors import UserError

_COMMANDS = ["run", "report", "compare", "folds", "data", "evaluate", "fit", "predict"]
_INTERRUPT_EXIT_CODE = 130  # what shells report for a program that Ctrl-C ended


class _DeduplicatingHandler(logging.Handler):
    """Prints each distinct log message once, although every worker and fold may repeat it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._seen_messages:
            self._seen_messages.add(text)
            click.echo(text, err=True)


class _LazyGroup(click.Group):
    """Imports a subcommand on demand, and reports input and file errors in one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            raise click.NoSuchCommand(cmd_name, possibilities=_COMMANDS, ctx=ctx)
        return getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click exits silently when a reader such as `head` closes the pipe
        except OSError as error:
            reason = error.strerror or str(error)
            raise click.ClickException(f"{error.filename}: {reason}" if error.filename else reason) from error
        except KeyboardInterrupt as interrupt:
            click.echo(" ".join(["\nInterrupted.", *getattr(interrupt, "__notes__", [])]), err=True)
            ctx.exit(_INTERRUPT_EXIT_CODE)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lwrdg")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Locally weighted multi-target regression with data gravitation (Reyes et al., 2018)."""
    gc.set_threshold(10_000)  # at the default, garbage collection takes a fifth of the import time
    atexit.register(gc.freeze)  # collecting the libraries' objects at exit takes a tenth of a short command
    if isinstance(sys.stdout, io.TextIOWrapper):  # its code page may lack a letter of some name
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("lwrdg_cli")
    handler = _DeduplicatingHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    ctx.call_on_close(lambda: logger.removeHandler(handler))
