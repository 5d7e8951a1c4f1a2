"""All that a GPU can check, in order of value: python -m benchmarks.gpu [PART...]. See docs/gpu.md."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

LIMIT_S, GRACE_S = 440, 20
PARITY = "tests/trainer/parallel/test_parity.py"
MODELS = "tests/trainer/models/test_todays_models.py"
SPLITS = "tests/trainer/parallel/test_splits.py"
RECOVERY = "tests/autotune/faults/test_recovery.py"
FIRST_PLANS = "2-llama or 3-llama or 4-qwen3 or 2-mixtral or 2-gemma2"
KILL = "four_ranks_go_down"


def parts(device_type: str, out: Path) -> dict[str, list[str]]:
    """Returns each part's arguments for Python."""

    def tests(words: str, *paths: str) -> list[str]:
        device = ["-m", "gpu", "-k", words] if device_type == "cuda" else ["-k", f"cpu and ({words})"]
        return ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *device, *paths]

    def benchmark(case: str) -> list[str]:
        return ["-m", "benchmarks.cuda.one_card", case]

    step = [f"tests/trainer/parallel/test_{name}.py" for name in ("attention", "fusion", "overlap")]
    step.append("tests/trainer/api/test_step.py")
    elsewhere = PARITY, MODELS, SPLITS, "tests/trainer/inside"  # The last needs a newer transformers than an image has.
    return {
        "parity": tests(f"random_plans and ({FIRST_PLANS}) or each_zero_stage", PARITY),
        "kill": tests(KILL, RECOVERY),
        "race": benchmark("race"),
        "lora": benchmark("lora"),
        "offload": benchmark("offload"),
        "nf4": benchmark("nf4"),
        "cost": benchmark("cost"),
        "commands": benchmark("commands"),
        "nvml": ["-m", "tests.profiles.nvml_tape", str(out / "nvml.json")],
        "step": tests("test", *step),
        "state": tests("test", "tests/trainer", *(f"--ignore={path}" for path in (*elsewhere, *step))),
        "families": tests("random_plans and 2-", PARITY),
        "models": tests("test", MODELS),
        "splits": tests("test", SPLITS),
        "plans": tests("not random_plans", PARITY),
        "recovery": tests(
            f"not {KILL}", RECOVERY, "tests/autotune/faults/test_copies.py", "tests/autotune/tuner/test_tuning.py"
        ),
        "profile": tests("test", "tests/profiles", "tests/autotune/commands/test_end_to_end.py"),
    }


def run_part(arguments: list[str], log: Path, limit_s: float = LIMIT_S) -> str:
    """Its output goes to the end of `log`. A part that is cut gets Ctrl-C first, so that it says how far it came."""
    with log.open("a") as output:
        process = subprocess.Popen([sys.executable, "-u", *arguments], stdout=output, stderr=output, process_group=0)
    try:
        return "failed" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
        return "cut"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_parts(chosen: dict[str, list[str]], out: Path, device: str) -> bool:
    out.mkdir(parents=True, exist_ok=True)
    (log := out / "gpu.log").touch()
    outcomes = {}
    for name, arguments in chosen.items():
        print(f"== {name}, on {device}", flush=True)
        start, offset = time.monotonic(), log.stat().st_size
        outcomes[name] = run_part(arguments, log)
        last_lines = log.read_bytes()[offset:].decode(errors="replace").splitlines()[-15:]
        result = {"part": name, "outcome": outcomes[name], "seconds": round(time.monotonic() - start)}
        with (out / "results.jsonl").open("a") as results:
            print(json.dumps(result | {"device": device, "torch": torch.__version__, "end": last_lines}), file=results)
        print(*last_lines, f"== {name} {result['outcome']} after {result['seconds']} s\n", sep="\n", flush=True)
    print(", ".join(f"{name} {outcome}" for name, outcome in outcomes.items()) + f". The whole output is in {log}.")
    return set(outcomes.values()) == {"passed"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(parts('cpu', Path()))}.")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="The folder for the results.")
    parser.add_argument("--rehearse", action="store_true", help="Use CPU ranks and small sizes.")
    options = parser.parse_args()
    every = parts("cpu" if options.rehearse else "cuda", options.out)
    if unknown := [name for name in options.parts if name not in every]:
        parser.error(f"There is no part {unknown[0]!r}. The parts are {', '.join(every)}.")
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.device_count():
        parser.error("torch sees no GPU. To use CPU ranks, add --rehearse, or REHEARSE=1 to make.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    device = "CPU ranks" if options.rehearse else f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    sys.exit(not run_parts({name: every[name] for name in options.parts or every}, options.out, device))


if __name__ == "__main__":
    main()
