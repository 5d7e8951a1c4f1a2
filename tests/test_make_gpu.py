"""The runner behind `make gpu`."""

import json
from importlib.util import find_spec
from pathlib import Path

import psutil

from benchmarks import gpu
from tests.autotune.tuner.test_interruptions import alive, until


def test_every_part_names_modules_and_tests_that_exist():
    parts = gpu.parts("cuda", Path()).values()
    assert [module for _, module, *_ in parts if not find_spec(module)] == []
    paths = {word.removeprefix("--ignore=") for words in parts for word in words if "tests/" in word}
    assert paths and [path for path in paths if not (Path(__file__).parents[1] / path).exists()] == []


def test_each_result_is_written_as_it_comes_and_a_failure_stops_nothing(tmp_path):
    results = tmp_path / "results.jsonl"
    parts = {"first": ["-c", "1 / 0"], "second": ["-c", f"print(open({str(results)!r}).read().count('failed'))"]}
    assert not gpu.run_parts(parts, tmp_path, "CPU ranks")
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    assert [(line["outcome"], line["end"][-1]) for line in lines] == [
        ("failed", "ZeroDivisionError: division by zero"),
        ("passed", "1"),
    ]


def test_a_part_that_takes_too_long_is_cut_with_its_children(tmp_path):
    script = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid); child.wait()"
    assert gpu.run_part(["-c", script], tmp_path / "log", 2) == "cut"
    child = int((tmp_path / "log").read_text().split()[0])
    until(lambda: not any(alive(process) for process in psutil.process_iter() if process.pid == child))
    assert "KeyboardInterrupt" in (tmp_path / "log").read_text()
