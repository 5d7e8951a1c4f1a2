"""The job's key: a peer without it gets nothing decoded, in either direction. Every socket is the test's own."""

import os
import pickle
import socket
import stat
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.trainer.strangers import Trace
from trainer.batch import Batch
from trainer.comm.pickles import dump_object, load_object
from trainer.comm.world import gathered, join_world
from trainer.errors import InputError, RunError
from trainer.workers import cluster
from trainer.workers.auth import handshake, keys
from trainer.workers.auth.handshake import GREETING, MAGIC, NONCE_BYTES, STRANGERS, Denied, Entrance, connect
from trainer.workers.auth.signed import SIGNATURE_BYTES
from trainer.workers.cluster import HINT, Cluster, Meeting, Placement, join_lead

HERE, KEY, OTHER_KEY = "127.0.0.1", b"k" * 32, b"o" * 32
CHALLENGE_BYTES, GREETING_BYTES = len(MAGIC) + NONCE_BYTES, GREETING.size + SIGNATURE_BYTES


def framed(message):
    return struct.pack("!i", len(message)) + message


def read(plain, size):
    return plain.recv(size, socket.MSG_WAITALL)


def soon(seconds=20):
    return time.monotonic() + seconds


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def pool(stack):
    stack.callback((pool := ThreadPoolExecutor(8)).shutdown, wait=False)
    return pool


@pytest.fixture
def listen(stack):
    def listen():
        listener = stack.enter_context(socket.create_server((HERE, 0), backlog=1024))
        return listener, listener.getsockname()[1]

    return listen


@pytest.fixture
def dial(stack):
    return lambda port: stack.enter_context(socket.create_connection((HERE, port)))


@pytest.fixture
def trap(tmp_path):
    """A pickle that fails the test if anything decodes it."""
    yield pickle.dumps(Trace(tmp_path / "decoded"))
    assert not (tmp_path / "decoded").exists()


class Job:
    """Its hosts are threads, each with one rank and with the home folder that the test gives it."""

    def __init__(self, pool, folder):
        self.pool, self.folder, self.store, self.own = pool, folder, dist.HashStore(), threading.local()
        self.meeting = Meeting(2, HERE, 29500, one_host=True)

    def start(self, rank, home, **changes):
        def run():
            self.own.home = self.folder / home
            placement, meeting = Placement(rank, rank, 0, f"host-{rank}", 1, False), replace(self.meeting, **changes)
            return (join_lead if rank else Cluster)(placement, meeting, self.store)

        return self.pool.submit(run)

    def run(self, *homes, **changes):
        return [self.start(rank, home, size=len(homes), **changes) for rank, home in enumerate(homes)]

    def key_of(self, home):
        return self.folder / home / keys.HOME_KEY

    def give_key(self, home, text="ab" * 32, mode=0o600):
        self.key_of(home).parent.mkdir(parents=True)
        self.key_of(home).write_text(text)
        self.key_of(home).chmod(mode)

    @property
    def port(self):
        return int(self.store.get(HINT).split()[0])


@pytest.fixture
def job(pool, tmp_path, monkeypatch):
    job = Job(pool, tmp_path)
    monkeypatch.setattr(Path, "home", lambda: job.own.home)
    monkeypatch.setattr(cluster, "JOIN_S", 30)
    return job


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(cluster, "KEY_S", 1)


def require_joined(lead, *agents):
    lead = lead.result(30)
    for worker, agent in enumerate(agents, 1):
        pipe, endpoint = agent.result(30)
        lead.agents[worker].send("down")
        pipe.send("up")
        assert (pipe.recv(), lead.agents[worker].recv(), endpoint.key) == ("down", "up", lead.key)
    return lead


@pytest.mark.parametrize("shared", ["a home", "out", "a copy of the key", "out with one, and a home with another"])
def test_hosts_join_with_whatever_they_share(job, shared, tmp_path):
    out = [tmp_path / "runs/out"]
    if shared == "a copy of the key":
        job.give_key("a")
        job.give_key("b")
    if shared.startswith("out with one"):
        hosts = [job.start(0, "a", size=3, folders=out), job.start(1, "b", folders=out), job.start(2, "a")]
    else:
        hosts = job.run("a", "a" if shared == "a home" else "b", folders=out if shared == "out" else [])
    assert require_joined(*hosts).hosts == (1,) * len(hosts)
    assert list(tmp_path.rglob(".key-*")) == [] and stat.S_IMODE(job.key_of("a").stat().st_mode) == 0o600


def test_a_home_that_takes_no_files_is_not_needed(job, tmp_path):
    (tmp_path / "file").touch()
    require_joined(*job.run("file", "file", folders=[tmp_path / "out"]))


def test_a_key_that_storage_shows_late_is_waited_for(job):
    job.give_key("a")
    hosts = job.run("a", "b")
    time.sleep(0.5)
    job.give_key("late")
    (job.folder / "late").rename(job.folder / "b")
    require_joined(*hosts)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (None, ""),
        ({"text": "cd" * 32}, ""),
        ({"mode": 0o640}, "chmod 600"),
        ({"text": ""}, "64 hexadecimal digits"),
    ],
)
def test_a_host_without_the_key_has_every_host_told_how_to_copy_it(job, impatient, key, words):
    job.give_key("a")
    if key:
        job.give_key("b", **key)
    errors = [host.exception(15) for host in job.run("a", "a", "b")]
    assert all(isinstance(error, InputError) and "ranks [2] have no key" in str(error) for error in errors), errors
    assert all("scp -p ~/.config/tp-autotune/key HOST:" in str(error) for error in errors) and words in str(errors[2])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can read a private file of another user, or make one")
def test_a_key_that_another_user_has_planted_is_not_used(job):
    job.give_key("a")
    os.chown(job.key_of("a"), 12345, 12345)
    job.own.home = job.folder / "a"
    ring = keys.find_keys([], "0" * 16)
    assert not ring.keys and "another user" in ring.faults[0]


def test_no_key_is_written_where_files_cannot_be_private(job, monkeypatch, tmp_path):
    job.own.home, opening = tmp_path / "a", os.open

    def open_to_all(path, flags, *mode):
        os.fchmod(descriptor := opening(path, flags, *mode), 0o644)
        return descriptor

    monkeypatch.setattr(os, "open", open_to_all)
    with keys.offer_keys([tmp_path / "out"]) as (ring, _):
        assert not ring.keys and len(ring.faults) == 2
        assert not any(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())


def test_jobs_that_make_the_home_key_at_once_get_the_same(pool, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    together, sync = threading.Barrier(4), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (together.wait(20), sync(descriptor)))

    def offer(_):
        with keys.offer_keys([]) as (ring, _):
            return tuple(ring.keys)

    assert set(pool.map(offer, range(4))) == {(bytes.fromhex((tmp_path / keys.HOME_KEY).read_text()),)}
    assert os.listdir((tmp_path / keys.HOME_KEY).parent) == ["key"]


def test_a_rank_cannot_join_another_job_of_its_user(job, impatient):
    hosts = job.start(0, "a"), job.start(1, "a", port=29501)
    assert all(isinstance(host.exception(15), InputError) for host in hosts)


def test_strangers_get_nothing_decoded_by_the_lead_and_do_not_hold_up_its_job(job, dial, pool, trap):
    def pester(port):
        for _ in range(STRANGERS + 10):
            dial(port)  # These stay silent.
        dial(port).sendall(MAGIC)  # This one stops halfway.
        dial(port).sendall(framed(trap) * 50)
        dial(port).sendall(GREETING.pack(MAGIC, b"", 1, trap) + bytes(SIGNATURE_BYTES) + framed(trap))
        dial(port).close()

    lead = job.start(0, "a")
    pester(job.port)
    agent = job.start(1, "a")
    lead, endpoint = require_joined(lead, agent), agent.result()[1]
    pester(endpoint.port)
    worker = pool.submit(endpoint.connect, 1)
    with lead.accept_worker(1, 20) as ours, worker.result(20) as theirs:
        theirs.send("from the worker")
        assert ours.recv() == "from the worker"


def test_the_lead_does_not_wait_for_the_worker_of_an_agent_that_is_gone(job):
    hosts = job.run("a", "a")
    lead = require_joined(*hosts)
    hosts[1].result()[0].close()
    with pytest.raises(EOFError):
        lead.accept_worker(1, 20)


@pytest.mark.parametrize("answer", ["a pickle at once", "a made-up proof", "the agent's own proof", "nothing"])
def test_an_agent_decodes_nothing_from_a_false_lead_and_goes_on_to_the_true_one(job, listen, trap, answer, monkeypatch):
    monkeypatch.setattr(cluster, "HOST_TIMEOUT_S", 2)
    job.give_key("a")
    listener, port = listen()
    job.store.set(HINT, f"{port} {'0' * 16}")
    agent = job.start(1, "a")
    with listener.accept()[0] as plain:
        if answer == "a pickle at once":
            plain.sendall(framed(trap) * 2)
        elif answer != "nothing":
            plain.sendall(MAGIC + bytes(NONCE_BYTES))
            proof = read(plain, GREETING_BYTES)[-SIGNATURE_BYTES:]
            plain.sendall((proof if "own" in answer else b"p" * SIGNATURE_BYTES) + framed(trap))
        require_joined(job.start(0, "a"), agent)


@pytest.mark.parametrize("hint", ["a pickle", '["127.0.0.1", 1, "token"]', "1 ../../key"])
def test_what_the_store_holds_is_only_a_hint(job, trap, hint):
    job.store.set(HINT, trap if hint == "a pickle" else hint)
    agent = job.start(1, "a")
    time.sleep(0.3)
    require_joined(job.start(0, "a"), agent)


def test_no_key_crosses_the_network(job, listen, dial, pool):
    def carry(source, target):
        with suppress(OSError):
            while more := source.recv(4096):
                heard.append(more)
                target.sendall(more)

    lead, (listener, port) = job.start(0, "a"), listen()
    heard, to_lead = [hint := job.store.get(HINT)], dial(job.port)
    job.store.set(HINT, f"{port} {hint.split()[1].decode()}")
    agent = job.start(1, "a")
    with listener.accept()[0] as to_agent:
        carriers = pool.submit(carry, to_agent, to_lead), pool.submit(carry, to_lead, to_agent)
        lead = require_joined(lead, agent)
        for plain in (to_agent, to_lead):
            plain.shutdown(socket.SHUT_RDWR)
        assert [carrier.result(20) for carrier in carriers] == [None, None]
    stored, everything = bytes.fromhex(job.key_of("a").read_text()), b"".join(heard)
    assert b"host-1" in everything and b"Endpoint" in everything
    for key in (stored, *job.meeting.keys(keys.Keyring([stored])), lead.key):
        assert key not in everything and key.hex().encode() not in everything


@pytest.fixture
def relayed(listen, dial, pool, stack):
    """A stranger passes a whole handshake on between a lead and its agent. Gives each end, and a socket to it."""
    (listener, port), (own_listener, own_port) = listen(), listen()
    arrival = pool.submit(stack.enter_context(Entrance(listener, [KEY])).wait, soon())
    agent = pool.submit(connect, HERE, own_port, KEY, 1)
    to_lead, to_agent = dial(port), stack.enter_context(own_listener.accept()[0])
    to_agent.sendall(read(to_lead, CHALLENGE_BYTES))
    to_lead.sendall(read(to_agent, GREETING_BYTES))
    to_agent.sendall(read(to_lead, SIGNATURE_BYTES))
    return {"lead": (arrival.result(20).pipe, to_lead), "agent": (agent.result(20), to_agent)}


@pytest.mark.parametrize("victim", ["lead", "agent"])
@pytest.mark.parametrize("trick", ["unsigned", "altered", "repeated", "sent back", "out of order", "too long"])
def test_a_stranger_who_relays_the_handshake_gets_nothing_decoded(relayed, victim, trick, trap):
    def overheard(pipe, plain):
        pipe.send("true")
        return framed(read(plain, struct.unpack("!i", read(plain, 4))[0]))

    (pipe, plain), peer = relayed.pop(victim), relayed.popitem()[1]
    plain.sendall(first := overheard(*peer))
    assert pipe.recv() == "true"
    second, third = overheard(*peer), overheard(*peer)
    forgeries = {
        "unsigned": framed(trap),
        "altered": framed(second[4 : 4 + SIGNATURE_BYTES] + trap),
        "repeated": first,
        "sent back": [overheard(pipe, plain) for _ in range(2)][1],
        "out of order": third,
        "too long": struct.pack("!iQ", -1, 2**63),
    }
    plain.sendall(forgeries[trick])
    with pytest.raises(ConnectionAbortedError, match="not signed"):
        pipe.recv()


def test_a_recorded_greeting_does_not_open_another_connection(listen, dial, pool, stack):
    (listener, port), (own_listener, own_port) = listen(), listen()
    arrival = pool.submit(stack.enter_context(Entrance(listener, [KEY])).wait, soon())
    pool.submit(connect, HERE, own_port, KEY, 1)
    with own_listener.accept()[0] as to_agent:
        to_agent.sendall(read(dial(port), CHALLENGE_BYTES))
        dial(port).sendall(read(to_agent, GREETING_BYTES))
        assert arrival.result(20) == handshake.Arrival(1)


def test_a_signed_connection_outlives_a_servers_new_start(listen, pool, stack):
    listener, port = listen()
    entrance = stack.enter_context(Entrance(listener, [OTHER_KEY, KEY]))
    stranger = pool.submit(connect, HERE, port, b"s" * 32, 1)
    assert entrance.wait(soon()).pipe is None and isinstance(stranger.exception(20), Denied)
    agent = pool.submit(connect, HERE, port, KEY, 1)
    lead, agent = entrance.wait(soon()).pipe, agent.result(20)
    lead.send(1)
    assert agent.recv() == 1
    again, agent._handle = pickle.loads(pickle.dumps(agent)), None  # As after exec, one object owns the descriptor.
    lead.send(2)
    again.send(3)
    assert (again.recv(), lead.recv()) == (2, 3)


class Nested:
    """A tensor's storage is a pickle inside the pickle."""

    def __init__(self, inner):
        self.inner = inner

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.inner,)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_with_no_key_only_plain_values_are_read(trap):
    ids = torch.arange(6).view(2, 3)
    batch, error, rest = load_object(dump_object((Batch(ids, ids), InputError("why"), [Path("a"), torch.int8])))
    assert torch.equal(batch.ids, ids) and repr(error) == "InputError('why')" and rest == [Path("a"), torch.int8]
    with pytest.raises(RunError, match="no plain value"):
        load_object(trap)
    with pytest.raises(pickle.UnpicklingError):
        load_object(pickle.dumps(Nested(trap)))


def test_in_a_script_the_trainers_collectives_are_guarded_and_the_scripts_own_are_not(stack, trap, tmp_path):
    if not dist.is_initialized():
        stack.callback(dist.destroy_process_group)
    join_world()
    with pytest.raises(RunError, match="no plain value"):
        gathered(Trace(tmp_path / "decoded"))
    dist.all_gather_object(found := [None], Nested)
    assert found == [Nested]
