import os
import random
import shutil
import signal
import time
from multiprocessing.shared_memory import SharedMemory

import pytest

from tests.experiment.support import (
    GLOBAL,
    LOCAL,
    execute_config,
    get_scores,
    has_ended,
    make_user_method,
    plan_config,
    read_event_pids,
    read_saved_scores,
    read_store_files,
    run_cli,
    start_cli,
    start_in_new_session,
    wait_until,
    write_config,
)
from tests.platforms import needs_posix

JOBS = 2


def kill_at_random_times(directory, kills, seed):
    """Kill runs `kills` times. Whenever a run completes, check its scores and restart with an empty store."""
    event_log = directory / "event_log"
    methods = [LOCAL, GLOBAL, make_user_method("slow", seconds=0.15, event_log=event_log)]
    config = write_config(directory, methods, evaluation={"folds": 8})
    execute_config(write_config(directory, [LOCAL, GLOBAL], name="compile.yaml"))
    shutil.rmtree(directory / "runs")
    started = time.monotonic()
    assert run_cli(config, f"--jobs={JOBS}").returncode == 0
    duration = time.monotonic() - started
    expected_scores = read_saved_scores(directory / "runs/mine")
    shutil.rmtree(directory / "runs")

    generator = random.Random(seed)
    while kills:
        event_log.unlink(missing_ok=True)
        before = read_store_files(directory)
        process = start_cli(config, f"--jobs={JOBS}", start_new_session=True)
        time.sleep(generator.uniform(0, duration))
        if process.poll() is None:
            generator.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
            kills -= 1
        _, stderr = process.communicate(timeout=60)  # waits for the workers too, which share its stderr
        assert process.returncode in (0, -signal.SIGKILL) and "corrupt" not in stderr, stderr
        after = read_store_files(directory)
        assert before.items() <= after.items()
        newly_stored = sum("user-models" in str(path.parent.name) for path in after.keys() - before.keys())
        assert len(read_event_pids(event_log, "started")) - newly_stored <= JOBS
        if not plan_config(config).tasks or not kills:
            assert run_cli(config, f"--jobs={JOBS}").returncode == 0
            assert read_saved_scores(directory / "runs/mine") == expected_scores
            shutil.rmtree(directory / "runs")


@needs_posix
def test_run_resumes_after_two_kills(tmp_path):
    kill_at_random_times(tmp_path, kills=2, seed=4)


@pytest.mark.slow
@needs_posix
def test_run_resumes_after_fifty_kills(tmp_path):
    kill_at_random_times(tmp_path, kills=50, seed=1)


def test_workers_exit_when_parent_is_killed(tmp_path):
    event_log = tmp_path / "event_log"
    process = start_cli(
        write_config(tmp_path, [make_user_method("endless", seconds=3600, event_log=event_log)]), "--jobs=1"
    )
    wait_until(lambda: read_event_pids(event_log, "started"))
    process.kill()
    process.communicate(timeout=60)
    wait_until(lambda: has_ended(read_event_pids(event_log, "started")[0]), timeout_seconds=60)


def send_interrupt(process):
    """Send SIGINT to the whole process group, as a terminal does on Ctrl-C."""
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in stderr, stderr
    return stderr


@needs_posix
def test_interrupt_stops_workers_and_explains_resuming(tmp_path):
    event_log = tmp_path / "event_log"
    process = start_in_new_session(
        write_config(tmp_path, [make_user_method("endless", seconds=3600, event_log=event_log)])
    )
    wait_until(lambda: read_event_pids(event_log, "started"))
    assert "run the same command to resume" in send_interrupt(process)
    assert all(has_ended(pid) for pid in read_event_pids(event_log, "started"))


@needs_posix
def test_interrupted_fresh_run_resumes_without_option(tmp_path):
    event_log = tmp_path / "event_log"
    config = write_config(
        tmp_path, [make_user_method("slow", seconds=0.3, event_log=event_log)], evaluation={"folds": 6}
    )
    expected = get_scores(execute_config(config))
    event_log.unlink()
    process = start_in_new_session(config, "--fresh", "--jobs=1")
    wait_until(lambda: len(read_event_pids(event_log, "started")) >= 3)
    assert "the same command without --fresh" in send_interrupt(process)
    assert 1 <= len(plan_config(config).pending_keys) <= 5
    assert get_scores(execute_config(config)) == expected


@needs_posix
@pytest.mark.parametrize(
    ("behaviour", "signal_name", "exit_code"),
    [
        ("parallel", None, 0),
        ("parallel-dies", None, 1),
        ("parallel", "SIGINT", 130),
        ("parallel", "SIGTERM", 143),
        ("parallel", "SIGKILL", -9),
    ],
)
def test_run_leaves_no_child_process_or_shared_memory(tmp_path, behaviour, signal_name, exit_code):
    """The model starts joblib's workers, a forked child and two resource trackers."""
    event_log = tmp_path / "event_log"
    seconds = 3600 if signal_name else 0
    method = make_user_method("parallel", behaviour=behaviour, seconds=seconds, event_log=event_log)
    process = start_in_new_session(write_config(tmp_path, [method], evaluation={"holdout": 0.4}))
    if signal_name:
        wait_until(lambda: read_event_pids(event_log, "started"))
        process.send_signal(signal.Signals[signal_name])
    _, stderr = process.communicate(timeout=300)  # waits for the children too, which share its stderr
    assert process.returncode == exit_code and "Traceback (" not in stderr, stderr
    assert "leaked" not in stderr or signal_name == "SIGKILL", stderr
    child_pids = read_event_pids(event_log, "child")
    assert len(child_pids) >= 5
    wait_until(lambda: all(map(has_ended, child_pids)), timeout_seconds=10)
    with pytest.raises(FileNotFoundError):
        SharedMemory(event_log.read_text().split()[1])
