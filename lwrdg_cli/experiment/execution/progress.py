"""Progress on standard error: a bar on a terminal, and occasional lines in a log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from tqdm import tqdm

_INITIAL_DELAY_SECONDS = 5.0
_LOG_INTERVAL_SECONDS = 30.0

_log = logging.getLogger(__name__)


class ProgressDisplay(tqdm):
    """A progress bar that is shown only if standard error is a terminal."""

    def __init__(self, *, show_times: bool = True) -> None:
        times = " {elapsed}, {remaining} left" if show_times else ""
        super().__init__(
            total=1,
            bar_format="{percentage:3.0f}% |{bar}|" + times + "{postfix}",
            smoothing=0,  # the mean rate since the start, because results arrive in bursts
            miniters=0,
            disable=None,
            leave=False,
        )

    def show_progress(self, fraction: float, status: str, log_message: str | None = None) -> None:
        """Show the finished `fraction` and `status` on a terminal, or else log `log_message`, if any."""
        self.set_postfix_str(status, refresh=False)
        self.update(min(fraction, 1) - self.n)
        if self.disable and log_message:
            _log.info("%s", log_message)


@contextmanager
def show_timed_progress(estimated_seconds: float) -> Iterator[None]:
    """Show elapsed against estimated time, for long work that reports no progress, such as a fit."""
    finished = Event()
    start_time = time.monotonic()

    def refresh_display() -> None:
        if finished.wait(_INITIAL_DELAY_SECONDS):
            return
        next_log_seconds = 0.0
        with ProgressDisplay(show_times=False) as display:
            while not finished.is_set():
                elapsed = time.monotonic() - start_time
                estimate = f", of about {estimated_seconds:.0f} s" if elapsed < estimated_seconds else ""
                status = f"training: {elapsed:.0f} s so far{estimate}"
                fraction = elapsed / max(estimated_seconds, 1.05 * elapsed)
                display.show_progress(fraction, status, status if elapsed >= next_log_seconds else None)
                if elapsed >= next_log_seconds:
                    next_log_seconds = elapsed + _LOG_INTERVAL_SECONDS
                finished.wait(1)

    thread = Thread(target=refresh_display, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
