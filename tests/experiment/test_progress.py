import logging

from lwrdg_cli.experiment.execution import progress
from tests.experiment.support import wait_until


def test_show_timed_progress_logs_elapsed_time(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_INITIAL_DELAY_SECONDS", 0)
    with caplog.at_level(logging.INFO, "lwrdg_cli"), progress.show_timed_progress(60):
        wait_until(lambda: caplog.text, timeout_seconds=30)
    assert "so far, of about 60 s" in caplog.text
