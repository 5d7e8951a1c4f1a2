"""A search in a process of its own: stopped, killed, resumed and watched."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest

from autotune.study.record import Study
from tests.autotune.pages import serving
from trainer import InputError, load_plan

NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def autotune(*args):
    command = [sys.executable, "-m", "autotune", *map(str, args)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with psutil.Popen(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def until(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(InputError):
            if value := condition():
                return value
        time.sleep(0.02)
    pytest.fail("timed out")


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_search_leaves_no_process_and_retries_its_trial(cli, searched, tmp_path, stop):
    command = ["run", *searched.profiled, "--trials", 4, "--out", tmp_path / "out"]
    with autotune(*command) as tuner:
        until((tmp_path / "out/logs/trial-2.log").exists)
        children = tuner.children(recursive=True)
        for rank in children[1:]:
            rank.suspend() if stop == signal.SIGINT else None  # Even a rank that is stuck must go.
        os.killpg(tuner.pid, stop)  # As a terminal sends Ctrl-C.
        output = tuner.communicate(timeout=60)[0]
    assert tuner.returncode == (130 if stop == signal.SIGINT else -stop) and "Traceback" not in output
    assert len(children) > 1 and until(lambda: not any(map(alive, children)))
    assert (tmp_path / "out/report.html").exists() == (stop == signal.SIGINT)
    before = Study(tmp_path / "out").trials()

    assert cli(*command).status == 0
    after = Study(tmp_path / "out").trials()
    assert [bool(trial.timed_s) for trial in after] == [True, True, False, True, True]
    assert after[:2] == before[:2] and after[2].interrupted and after[3].strategy.tp == before[2].strategy.tp
    assert load_plan(tmp_path / "out/plan.json").measured


def test_polling_the_dashboard_loses_no_trial(refused, searched, tmp_path):
    command = ["run", *searched.profiled, "--trials", 5, "--out", tmp_path / "out"]
    with autotune(*command) as tuner:
        until((tmp_path / "out/logs/trial-0.log").exists)
        assert "in use by a running job" in refused(*command)
        counts = set()
        with serving(tmp_path / "out") as url:
            while tuner.poll() is None:
                counts.add(len(json.load(NO_PROXY.open(f"{url}/api/studies/1"))["trials"]))
                time.sleep(0.3)
        assert tuner.returncode == 0, tuner.stdout.read()
    assert [bool(trial.timed_s) for trial in Study(tmp_path / "out").trials()] == [True] * 5
    assert len(counts) > 1, "the dashboard is live"


def test_the_dashboard_cannot_delete_the_study(refused, copied):
    with serving(copied) as url:
        with pytest.raises(urllib.error.HTTPError, match="405"):
            NO_PROXY.open(urllib.request.Request(f"{url}/api/studies/1", method="DELETE"))
        assert "Choose another --port" in refused("dashboard", copied, "--port", url.rpartition(":")[2])
    assert len(Study(copied).trials()) == 7
