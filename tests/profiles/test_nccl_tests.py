"""The logs of nccl-tests, and the curves that are fitted to them."""

import json
import re
from statistics import median

import pytest

from profiles.format import CollectiveSample, load_any_profile
from profiles.known import KNOWN, gpu_named
from profiles.nccl_tests import read_logs
from profiles.network import Curve, Network
from tests.public import DATA, needs_public_data
from trainer import InputError

TIMES = {1024: 20.5, 2**20: 61.25, 2**30: 16215}  # In µs.


def log(name="all_reduce_perf", factor=1.5, old=False, root=-1, hosts="aabb", gpu="NVIDIA H100 80GB HBM3"):
    lines = [] if old else [f"# Collective test starting: {name}"]
    lines += ["# nThread 1 nGpus 1 minBytes 1024 maxBytes 1073741824 step: 1024(factor)", "# Using devices"]
    group = "" if old else "Group  0 "
    lines += [f"#  Rank {r:2} {group}Pid {r} on {h} device  0 [0x1b] {gpu}" for r, h in enumerate(hosts)]
    lines += ["#  size count type redop time algbw busbw error time algbw busbw error"]
    for size, us in {0: 20.0, **TIMES}.items():
        half = f"{us:8} {size / us / 1000:7.2f} {factor * size / us / 1000:7.2f} {'2e-07' if old else 0:>6}"
        lines.append(f"{size:12} {size // 4:12} float sum {'' if old and root < 0 else root:>6} {half} {half}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 33.1", ""])


def read(tmp_path, text, *ops, **options):
    (path := tmp_path / "nccl.log").write_bytes(text.encode())
    return [(s.op, s.ranks, s.hosts, s.bytes, s.time_s) for s in read_logs([path], ops, **options).collectives]


def rows(op):
    return [(op, 4, 2, size, pytest.approx(us / 1e6)) for size, us in TIMES.items()]


DEBUG = "a:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 4 - 8 2 float 1.0 2.0 3.0 0\n"
FORMS = {
    "plain": lambda text: text,
    "slurm": lambda text: re.sub(r"(?m)^", " 0: ", text),
    "mpirun": lambda text: re.sub(r"(?m)^", "[1,0]<stdout>:", text),
    "timestamps": lambda text: re.sub(r"(?m)^", "2026-01-29T18:02:19.123456Z ", text),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "debug lines": lambda text: text.replace("\n", "\n" + DEBUG),
    "debug lines inside rows": lambda text: re.sub(r"(float sum .{6})", lambda row: row[1] + DEBUG, text),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_of_a_log_gives_the_same_times(tmp_path, form):
    both = log() + log("/opt/build/alltoall_perf", 0.75)
    assert read(tmp_path, form(both)) == rows("all_reduce") + rows("all_to_all")
    old = log(old=True) + log(factor=0.75, old=True)
    assert read(tmp_path, form(old), "allreduce", "all_gather") == rows("all_reduce") + rows("all_gather")


@pytest.mark.parametrize(
    ("text", "ops", "cause"),
    [
        (log(old=True), [], "does not name its collective"),
        (log(old=True) * 3, ["all_reduce"] * 2, "once for each of the 3"),
        (log(old=True), ["all_gather"], "is not all_gather on 4 ranks"),
        (log(old=True), ["gossip"], "--op is 'gossip'"),
        (log(old=True, root=0, factor=1), ["send_recv"], "is of broadcast or reduce"),
        (log("scatter_perf"), [], "is of scatter_perf"),
        (log()[:-90], [], "line 1: all_reduce_perf is cut off after"),
        (log()[:-90] + "\n" + log(), [], "cut off .* With --skip-failed"),
        (log()[:400] + "\nb: Test NCCL failure common.cu:1 'remote error'", [], "failed: Test NCCL failure"),
        (log().replace("0 OK", "12 FAILED"), [], "failed: Out of bounds values : 12 FAILED"),
        (log().replace(" time ", " cputime "), [], "the host's times"),
        (log().replace("61.25", "6125"), [], "is not the 17.12 GB/s of its row"),
        (log(hosts="a"), [], "lists 1 ranks"),
        (log() + log(gpu="NVIDIA L40S"), [], "different GPUs"),
        ("srun: error: no nodes", [], "is of a run that failed: srun: error: no nodes"),
        ("Hello", [], "has no '# nThread' line"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_log_is_refused_with_its_cause(tmp_path, text, ops, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text, *ops)


def test_the_command_keeps_whole_tests_and_other_files(cli, refused, tmp_path):
    (tmp_path / "a.log").write_text(log("sendrecv_perf", 1)[:-90] + "\n" + log() + log("broadcast_perf", 1, root=0))
    assert "is kept" in refused("profile", "--from-nccl-tests", "a.log", "--out", "a.log")
    assert "not both" in refused("profile", "--from-nccl-tests", "a.log", "--model", "demo", "--out", "p.json")
    ended = cli("profile", "--from-nccl-tests", "a.log", "--skip-failed", "--out", "p.json")
    assert ended.status == 0 and "sendrecv_perf is cut off" in ended.err and "is of broadcast_perf" in ended.err
    first = {"op": "all_reduce", "ranks": 4, "bytes": 1024, "time_s": 20.5e-6}
    assert first.items() <= json.loads((tmp_path / "p.json").read_text())["collectives"][0].items()
    assert gpu_named(load_any_profile(tmp_path / "p.json").device) == KNOWN["h100-sxm"]
    assert "no times of a model" in refused("run", "--model", "demo", "--profile", "p.json")


def test_a_ring_has_a_card_for_each_of_its_ranks_on_a_host():
    network = Network({"all_gather": Curve(0, 0, 0, 300)}, {"all_gather": Curve(0, 1, 0, 50)})
    assert network.time_s("all_gather", 8, 1, 2400) == pytest.approx(7)
    assert network.time_s("reduce_scatter", 4, 2, 400) == pytest.approx(3 + 300 / 100)
    assert network.time_s("all_reduce", 16, 2, 4800) == pytest.approx(30 + 9000 / 300), "the host's own links bind"


def test_a_fit_finds_a_network_again_beyond_its_samples():
    true = KNOWN["a100-sxm"].network
    cases = [("all_reduce", n, h, 4**power) for n, h in [(2, 1), (8, 1), (4, 4), (8, 4)] for power in range(5, 15)]
    samples = [
        CollectiveSample(op=o, ranks=n, hosts=h, bytes=b, time_s=true.time_s(o, n, h, b)) for o, n, h, b in cases
    ]
    fitted = Network().refitted(samples)
    for case in [("all_reduce", 4, 1, 3e6), ("all_reduce", 64, 32, 1e10)]:
        assert fitted.time_s(*case) == pytest.approx(true.time_s(*case), rel=0.02)


@needs_public_data
def test_every_published_log_is_read_or_refused():
    folder = DATA / "nccl-tests"
    for path in folder.glob("h100/*.log"):
        hosts, each = map(int, re.search(r"N(\d+)_G(\d+)", path.name).groups())
        columns = [line.split() for line in path.read_text().splitlines() if line.strip()[:1].isdigit()]
        expected = [(hosts * each, hosts, int(row[0]), pytest.approx(float(row[5]) / 1e6)) for row in columns]
        assert [(s.ranks, s.hosts, s.bytes, s.time_s) for s in read_logs([path]).collectives] == expected
    for op in ("allgather", "allreduce", "alltoall", "reducescatter"):
        lines = (path := folder / f"a100/nccl_{op}.log").read_text().splitlines()
        columns = [line.split() for line in lines if " float " in line and line.split()[0] != "0"]
        expected = [(8, int(row[0]), pytest.approx(float(row[-8]) / 1e6)) for row in columns]
        assert [(s.ranks, s.bytes, s.time_s) for s in read_logs([path], [op]).collectives] == expected
    for pattern, cause in [("h100/failed/*", "failed: Test NCCL"), ("a100/*_broadcast.log", "is of broadcast")]:
        with pytest.raises(InputError, match=cause):
            read_logs(list(folder.glob(pattern)), ["all_reduce"])
    samples = read_logs(list(folder.glob("h100/*.log"))).collectives
    fitted = Network().refitted(sample for sample in samples if sample.ranks != 20)
    assert median(abs(fitted.time_s(s.op, 20, 10, s.bytes) / s.time_s - 1) for s in samples if s.ranks == 20) < 0.1
