"""The commands across hosts, under torchrun and Slurm, and with a database server."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from autotune.cost.topology import Topology
from autotune.planner.planner import Planner
from autotune.study.record import Study
from autotune.study.storage import Database
from benchmarks.faults.chaos import read_lines
from benchmarks.faults.hosts import TwoHosts, can_make_hosts, kill_tree
from profiles.degrees import degree_groups, stage_groups, world_degrees
from profiles.format import Hardware, load_profile
from tests.autotune.ideal import ideal_profile
from tests.autotune.tuner.test_interruptions import alive, until
from tests.tiny import make_model, write_config
from trainer import InputError, Plan, load_plan
from trainer.layout.resolving import resolve
from trainer.models.describe import describe
from trainer.resilience.fallback import shrunk
from trainer.run.records import journal
from trainer.run.records.lease import Lease
from trainer.workers import cluster, launched

SHAPE = describe(make_model(num_hidden_layers=4))
needs_root = pytest.mark.skipif(not can_make_hosts(), reason="network namespaces need root, ip and tc")


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path_factory):
    """A launched command leaves a key there."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))


@pytest.mark.parametrize("hosts", [(8, 8), (3, 2), (1, 4, 6), (7,)])
def test_groups_and_stages_keep_to_their_hosts(hosts):
    ends = {sum(hosts[: n + 1]) for n in range(len(hosts))}
    assert {1, max(hosts), sum(hosts)} <= set(world_degrees(hosts))
    for degree in world_degrees(hosts):
        groups = degree_groups(hosts, degree)
        assert max(map(len, groups)) == degree and [r for group in groups for r in group] == list(range(sum(hosts)))
        assert degree > max(hosts) or ends <= {group.stop for group in groups}
    assert {stage.stop for stage in stage_groups(hosts, len(hosts))} == ends


def test_the_search_keeps_heavy_traffic_off_the_link_between_hosts():
    profile = ideal_profile(SHAPE, 5)
    links = [
        s.model_copy(update={"time_s": t, "between_hosts": b})
        for s in profile.collectives
        for t, b in [(1e-12, None), (1e-6, True)]
    ]
    profile = profile.model_copy(
        update={"collectives": links, "hardware": Hardware(device_type="cpu", devices=[], hosts=[3, 2])}
    )
    planner = Planner(Topology.of(profile), SHAPE, 20, 8, 2**40)
    best = planner.space.layout(planner.best().strategy)
    assert best.stages == (range(3), range(3, 5))


def test_survivors_groups_stay_on_their_hosts():
    layout = resolve(Plan(world_size=12, default={"tp": 4}), SHAPE)
    for lost, sizes in [({1}, [3, 4, 4]), ({4, 5, 6, 7}, [4, 4]), (set(range(8)), [2, 2])]:
        assert list(map(len, next(shrunk(layout, sorted(set(range(12)) - lost), 12)).groups["head"])) == sizes


@needs_root
@pytest.mark.alone
def test_two_hosts_tune_and_train_through_a_dead_trial_a_dead_worker_and_a_cut_link(cli, tmp_path):
    write_config(tmp_path / "tiny.json", "mistral")
    (tmp_path / "text.txt").write_text("Some words. " * 20)
    out = tmp_path / "out"

    def ranks(count):
        assert runs[0].poll() is None
        return [line["world_size"] for line in read_lines(out / "metrics.jsonl")[-2:]] == [count] * 2

    with TwoHosts("200mbit") as hosts, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
        hosts.callback(lambda: print(*(log.read_text()[-5000:] for log in tmp_path.glob("host-*.log"))))
        hosts.run(0, "ip link add first-only type veth")
        runs = hosts.torchrun((2, 1), tmp_path, "-m", "tests.autotune.launched", tmp_path)
        until(lambda: runs[0].poll() is not None or (tmp_path / "search/profile.json").exists())
        until(lambda: ranks(3))
        os.kill(json.loads((out / "workers.json").read_text())[2]["pid"], signal.SIGKILL)
        until(lambda: ranks(2))
        until(lambda: ranks(3))
        theirs = runs[1].children(recursive=True)
        hosts.run(1, "ip link set link0 down")
        until(lambda: ranks(2) and not any(map(alive, theirs)))
    assert "is lost with its host" in (out / "events.jsonl").read_text()

    profile, trials = load_profile(tmp_path / "search/profile.json"), Study(tmp_path / "search").trials()
    inside, between = (link.bandwidth_bytes_per_s for link in profile.links if link.op == "send_recv")
    assert profile.hardware.hosts == [2, 1] and between < 30e6 < inside
    assert "rank 2 was killed" in trials[0].reason and load_plan(tmp_path / "search/plan.json").verified
    assert profile.data.name == "text.txt" and list((tmp_path / "search/tokens").iterdir())
    assert "starts the ranks died" in trials[1].reason
    losses = [line["loss"] for line in read_lines(out / "metrics.jsonl")]
    (tmp_path / "one.json").write_text('{"model": "tiny.json", "world_size": 1, "seq_len": 8, "global_batch": 6}')
    assert cli("train", "--plan", "one.json", "--steps", len(losses), "--out", "unbroken").status == 0
    assert losses == pytest.approx([line["loss"] for line in read_lines(tmp_path / "unbroken/metrics.jsonl")], rel=1e-4)


def test_a_start_that_is_taken_over_writes_no_more(cli, monkeypatch, tmp_path):
    append, before = journal.Journal._append, {}

    def files():
        return {path: path.read_bytes() for path in (tmp_path / "out").glob("*.json*")}

    def taken_over(self, line):
        append(self, line)
        if line["step"] == 3:
            Lease(tmp_path / "out")
            self._written_at = float("inf")
            before.update(files())

    monkeypatch.setattr(journal.Journal, "_append", taken_over)
    write_config(tmp_path / "tiny.json")
    (tmp_path / "plan.json").write_text('{"model": "tiny.json", "world_size": 1, "seq_len": 8, "global_batch": 2}')
    ended = cli("train", "--plan", "plan.json", "--steps", 9, "--checkpoint-every", 4, "--out", "out")
    assert ended.status == 1 and "has taken over" in ended.err
    assert files() == before and not (tmp_path / "out/checkpoints").exists()


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@needs_root
@pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs Slurm's slurmctld, slurmd and srun")
@pytest.mark.slow
def test_verify_under_a_real_slurm(tmp_path):
    write_config(tmp_path / "tiny.json")
    (tmp_path / "plan.json").write_text('{"model": "tiny.json", "world_size": 2, "default": {"tp": 2}}')
    with TwoHosts("1gbit") as hosts, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (conf := Path(folder) / "slurm.conf").write_text(
            SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=folder)
        )
        environment = {**os.environ, "SLURM_CONF": str(conf), "CUDA_VISIBLE_DEVICES": ""}
        for daemon in ("slurmctld", "slurmd"):  # In a namespace, since they listen on every interface.
            stack.callback(kill_tree, psutil.Popen([*hosts.inside(0), daemon, "-D"], env=environment))
        command = [
            *hosts.inside(0),
            "srun",
            "-n",
            "2",
            sys.executable,
            "-m",
            "autotune",
            "verify",
            "--plan",
            "plan.json",
        ]
        ended = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0 and ended.stdout.count("trains the same model") == 1, ended.stderr


def test_a_slurm_step_of_several_nodes_meets_at_its_first(monkeypatch, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$3" = "n[07-08]" ] && echo n07 && echo n08')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    step = {"PROCID": 5, "NODEID": 1, "LOCALID": 2, "STEP_NUM_TASKS": 6, "STEP_NUM_NODES": 2, "JOB_ID": 1, "STEP_ID": 3}
    for name, value in {**step, "STEP_NODELIST": "n[07-08]", "CPUS_PER_TASK": 4}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert cluster.is_launched()
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert not cluster.is_launched(), "a shell from srun --pty has the step's variables, and no other task"
    placement, *rest = launched._read_environment()
    assert (placement.rank, placement.host, placement.local_rank, placement.threads, rest) == (
        5,
        1,
        2,
        4,
        [6, "n07", 20019, False],
    )


def test_a_job_of_one_host_listens_on_loopback_whatever_its_name_resolves_to(monkeypatch):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    monkeypatch.setattr(os, "environ", os.environ | {"TORCHELASTIC_RUN_ID": "1", "MASTER_ADDR": "127.0.0.2"})
    os.environ |= dict.fromkeys(("RANK", "GROUP_RANK", "LOCAL_RANK", "MASTER_PORT"), "0")
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1")
    before = listening()
    with launched.launched():
        assert [address.ip for address in listening() - before] == ["127.0.0.1"] * 3


ON_TWO_NODES = """
import sys
from pathlib import Path
from trainer import InputError
from trainer.workers.launched import launched
from trainer.workers.supervisor import Supervisor

try:
    with launched(*map(Path, sys.argv[1:])) as cluster, Supervisor(cluster) as supervisor:
        from tests.trainer.strangers import gather_ranks

        supervisor.preload = ["starts_cuda"]  # So the agent starts again, and must keep its signed connection.
        print(supervisor.call(gather_ranks, world_size=2, device_type="cpu", log=Path("ranks.log").absolute()))
except InputError as error:
    sys.exit(f"refused: {error}")
"""


def on_two_nodes(folder, *arguments):
    """Runs a Slurm step of two nodes that have a home folder each. Returns their statuses and what they printed."""
    (folder / "starts_cuda.py").write_text("import trainer.workers.preload as p\np.has_started_cuda = lambda: True")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2, "SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0}
    step |= {"SLURM_LOCALID": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    step |= {"PYTHONPATH": Path(__file__).parents[3], "CUDA_VISIBLE_DEVICES": ""}
    command, nodes = [sys.executable, "-c", ON_TWO_NODES, *arguments], []
    with ExitStack() as stack:
        for node in range(2):
            own = step | {"SLURM_PROCID": node, "SLURM_NODEID": node, "HOME": folder / f"home-{node}"}
            environment = os.environ | {name: str(value) for name, value in own.items()}
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            nodes.append(stack.enter_context(subprocess.Popen(command, env=environment, cwd=folder, **options)))
            stack.callback(nodes[-1].kill)
        said = [node.communicate(timeout=300)[0] for node in nodes]
    return [node.returncode for node in nodes], said


@pytest.mark.slow
def test_nodes_that_share_nothing_are_each_told_how_to_copy_the_key(tmp_path):
    statuses, said = on_two_nodes(tmp_path)
    assert statuses == [1, 1] and all("refused: The ranks [1] have no key" in text for text in said), said
    assert all("scp -p ~/.config/tp-autotune/key HOST:.config/tp-autotune/key" in text for text in said)


@pytest.mark.slow
def test_nodes_that_share_only_the_output_folder_need_no_step(tmp_path):
    statuses, said = on_two_nodes(tmp_path, "runs/out")
    assert statuses == [0, 0] and "[[0, 1], [0, 1]]" in said[0], said
    assert not (tmp_path / "runs").exists(), "neither the key nor the folders that were made for it are left"


@pytest.fixture
def postgres():
    if not (initdb := next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)):
        pytest.skip("needs a PostgreSQL server")
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        (Path(folder) / "password").write_text("s3cr@t-word")
        shutil.chown(folder, user or os.geteuid())
        options = ["-N", "-U", "tuner", "--pwfile=password", "--auth=scram-sha-256", "data"]
        subprocess.run([initdb, *options], user=user, cwd=folder, check=True, capture_output=True)
        port, _ = free.getsockname()[1], free.close()
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", folder, "-F"]
        with subprocess.Popen([initdb.with_name("postgres"), *options], user=user, cwd=folder) as server:
            until(
                lambda: not subprocess.run([initdb.with_name("pg_isready"), "-qh", folder, "-p", str(port)]).returncode
            )
            yield f"postgresql+psycopg://tuner:s3cr%40t-word@127.0.0.1:{port}/postgres"
            server.send_signal(signal.SIGINT)


def test_a_search_in_postgres_resumes_and_its_password_goes_nowhere(
    cli, refused, searched, postgres, tmp_path, monkeypatch
):
    run = ["run", *searched.profiled, "--out", "out", "--storage"]
    said = [refused(*run, postgres.replace("s3cr", "wrong-s3cr")), *cli(*run, postgres, "--trials", 1)[1:]]
    assert "password authentication failed" in said[0] and not (tmp_path / "out/study.db").exists()
    said += [refused("trials", "out")]
    monkeypatch.setenv("PGPASSWORD", "s3cr@t-word")
    ended = cli(*run[:-1], "--trials", 2)
    assert ended.status == 0 and "Resuming" in ended.err
    assert [trial["state"] for trial in json.loads(cli("trials", "out", "--format", "json").out)] == ["complete"] * 2
    stored = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any("s3cr" in text for text in [*said, *ended[1:], *stored])


@pytest.mark.parametrize(
    "url",
    [
        "mysql://u:s3cr@t@host/db",
        "postgres s3cr",
        "nosuch://u:s3cr@host/db",
        "mysql://host/db?password=s3cr",
        "mysql://u:p@s3cr?et@h/db",
        "mssql+pyodbc:///?odbc_connect=UID%3Du%3BPWD%3Ds3cr",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(InputError) as refusal:
        Database(url).open()
    assert "s3cr" not in str(refusal.value)
