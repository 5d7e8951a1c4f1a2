"""A worker that outlives its worlds: its line to the supervisor, and how it enters and leaves a world.

A world is halted in two phases. First every member is *fenced*, and trusts no collective that ends from then on. Only
then are the collectives *broken*: an aborted NCCL kernel ends with garbage, and may pass that to a peer.
"""

import gc
import os
import queue
import signal
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from trainer.parallel import groups
from trainer.parallel.world import start_world, synchronize
from trainer.workers.launcher import Launch
from trainer.workers.rank import COLLECTIVE_TIMEOUT, device_index, log_error, open_store, set_up_process

UNSENT_TAG = 2**30
# torch's watchdog would end the survivors of a failed collective. The supervisor decides that instead.
NCCL_REQUIRED = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",  # Or it sleeps for a minute after an error, and the group's end waits.
}
LAUNCH_S = 2.0  # The longest that an abort waits for a collective's launch to return.


class Halted(Exception):
    """The supervisor has fenced this member's world."""


class Member:
    def __init__(self, launch: Launch, worker: int, pipe: Connection) -> None:
        self.worker, self._launch, self._pipe = worker, launch, pipe
        self.device = (
            torch.device("cuda", device_index(launch, worker)) if launch.device_type == "cuda" else torch.device("cpu")
        )
        self.asked: set[str] = set()  # "pause" and "save" from the supervisor, and "stop" from a signal.
        self.fenced = False
        self._orders: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._sending, self._unwound, self._broken = threading.Lock(), threading.Event(), threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.asked.add("stop"))
        self._retired: list[Any] = []  # The process groups of worlds that have ended.
        self._waiter = ThreadPoolExecutor(1)
        self._given_up: Future[None] = Future()
        if self.device.type == "cpu":
            groups.wait_for = self._wait_beside
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, value: Any = None) -> None:
        with self._sending:
            self._pipe.send((kind, value))

    def receive(self) -> tuple[str, Any]:
        """The next order. Those that came before a fence are still given."""
        if (order := self._orders.get())[0] == "fence":
            raise Halted
        return order

    def require_unfenced(self) -> None:
        if self.fenced:
            raise Halted

    def _wait_beside(self, works: list[Any]) -> None:
        """gloo never fails a receive whose connection closes in the middle of its message. So a thread waits for it."""
        if works:
            waiting = self._waiter.submit(groups.wait_here, works)
            if waiting not in wait([waiting, self._given_up], return_when=FIRST_COMPLETED).done:
                raise Halted
            waiting.result()

    def _listen(self) -> None:
        try:
            while True:
                kind, value = self._pipe.recv()
                if kind in ("pause", "save"):
                    self.asked.add(kind)
                elif kind == "break":
                    self._break_world()
                else:
                    self.asked.discard("pause" if kind == "go" else "")
                    self.fenced |= kind == "fence"
                    self._orders.put((kind, value))
                    if kind == "fence":
                        self.send("fenced")
        except Exception as error:
            if not isinstance(error, EOFError | OSError):
                log_error(f"worker {self.worker}", error)
            os._exit(1)

    def enter_world(self, generation: int, rank: int, world_size: int, connect_s: float) -> None:
        """Until connected(), groups time out after `connect_s`: nothing else ends a wait for a peer that has died."""
        self.require_unfenced()
        store = open_store(self._launch, f"world-{generation}")
        store.set_timeout(timeout := timedelta(seconds=connect_s))
        c10d._world.group_count = 0  # Groups are named by this count, and an entry that fails leaves it raised.
        start_world(self.device.type, self.device.index, store=store, rank=rank, world_size=world_size, timeout=timeout)

    def connected(self) -> None:
        for group in list(c10d._world.pg_map):
            c10d._set_pg_timeout(COLLECTIVE_TIMEOUT, group)
        # A group's end waits for its collectives, and such a receive for its timeout.
        threading.Thread(target=self._retired.clear, daemon=True).start()
        self._retired = []
        self.require_unfenced()

    def _break_world(self) -> None:
        """Makes every collective fail, until the main thread has come out. That may be making new groups."""
        while True:
            unwound = self._unwound.is_set()
            for group, (backend, _) in list(c10d._world.pg_map.items()):
                if backend == "gloo":
                    _close_pairs(group)
            if not self._given_up.done():
                self._given_up.set_result(None)
            if self.device.type == "cuda" and dist.is_initialized():
                try:
                    _abort_communicators()
                except RuntimeError as error:  # The supervisor ends this worker if it stays that way.
                    log_error(f"worker {self.worker}", error)
                    time.sleep(1)
                    continue
            if unwound:
                break
            self._unwound.wait(0.05)
        self._unwound.clear()
        self._broken.set()

    def await_break(self) -> None:
        """A member that failed keeps its connections until all are fenced, so that no peer fails only for that."""
        self._unwound.set()
        self._broken.wait()
        self._broken.clear()

    def leave_world(self) -> None:
        """After await_break(). It raises if the device has failed."""
        if dist.is_initialized():
            self._retired += c10d._world.pg_map
            dist.destroy_process_group()
        self._waiter.shutdown(wait=False)
        self._waiter, self._given_up = ThreadPoolExecutor(1), Future()
        gc.collect()
        synchronize(self.device)
        while not self._orders.empty():
            self._orders.get()
        self.fenced = False
        self.asked &= {"stop"}


def _abort_communicators() -> None:
    """All at once: an abort waits for its stream, whose kernel may be queued behind another communicator's.

    NCCL wants no thread inside it during an abort, so this waits for a launch to return, and keeps the next one out.
    A launch that does not return is stuck behind a kernel that only the abort can end, as when torch's watchdog aborts.
    """
    groups = [group for group, (backend, _) in list(c10d._world.pg_map.items()) if backend != "gloo"]
    locked = groups.launching.acquire(timeout=LAUNCH_S)
    try:
        with ThreadPoolExecutor(max(len(groups), 1)) as pool:
            list(pool.map(lambda group: group.abort(), groups))
        c10d._abort_process_group()
    finally:
        if locked:
            groups.launching.release()


def _close_pairs(group: Any) -> None:
    """gloo has no abort. But a receive that times out closes all of a group's connections, and fails what waits."""
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, UNSENT_TAG).wait(timedelta(milliseconds=1))


def run_member(launch: Launch, worker: int, pipe: Connection) -> None:
    set_up_process(launch, worker)
    os.environ.update(NCCL_REQUIRED)
    member = Member(launch, worker, pipe)
    try:
        if launch.device_type == "cuda":
            torch.cuda.set_device(member.device)
        torch.ones(1, device=member.device).sum().item()  # A device that is still broken must not disturb the others.
        launch.function(member, *launch.args)
    except Exception as error:
        member.send("lost", log_error(f"worker {worker}", error))
    os._exit(1)
