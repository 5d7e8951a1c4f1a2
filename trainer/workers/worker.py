"""A worker: its line to the supervisor, its tasks, and how it enters and leaves a world. It outlives its worlds.

A world is halted in two phases. First every worker is *fenced*, and trusts no collective that ends from then on. Only
then are the collectives *broken*: an aborted NCCL kernel ends with garbage, and may pass that to a peer.
"""

import gc
import importlib
import os
import queue
import signal
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, cast

import torch
import torch.distributed as dist

from trainer.comm.groups import Transport
from trainer.comm.world import start_world, synchronize
from trainer.private.pytorch import abort_world, live_groups, restart_group_names
from trainer.workers.messages import (
    Break,
    Failed,
    Fence,
    Fenced,
    Launch,
    Lost,
    Message,
    Progress,
    Request,
    Result,
    Task,
)
from trainer.workers.process import device_index, is_out_of_memory, log_error, log_to, open_store, set_up_process

COLLECTIVE_TIMEOUT = timedelta(minutes=30)
UNSENT_TAG = 2**30
LAUNCH_S = 2.0  # The longest that an abort waits for a collective's launch to return.


class Halted(Exception):
    """The supervisor has fenced this worker's world."""


class _Interruptible(Transport):
    """gloo never fails a receive whose connection closes in the middle of its message. So a thread waits for it."""

    def __init__(self) -> None:
        super().__init__()
        self.waiter, self.given_up = ThreadPoolExecutor(1), Future[None]()

    def wait(self, works: list[Any]) -> None:
        if works:
            waiting = self.waiter.submit(super().wait, works)
            if waiting not in wait([waiting, self.given_up], return_when=FIRST_COMPLETED).done:
                raise Halted
            waiting.result()


class Worker:
    def __init__(self, launch: Launch, number: int, pipe: Connection) -> None:
        self.number, self.rank, self.world_size = number, number, launch.world_size
        self._launch, self._pipe = launch, pipe
        cuda = launch.device_type == "cuda"
        self.device = torch.device("cuda", device_index(launch, number)) if cuda else torch.device("cpu")
        self.transport = Transport() if cuda else _Interruptible()  # A halt can end its collectives.
        self.asked: set[str] = set()  # The supervisor's requests, and "stop" from a signal.
        self.fenced = False
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._sending, self._unwound, self._broken = threading.Lock(), threading.Event(), threading.Event()
        self._retired: list[Any] = []  # The process groups of worlds that have ended.
        for signal_number in (signal.SIGTERM, signal.SIGINT) if launch.task.lasting else ():
            signal.signal(signal_number, self._take_signal)
        threading.Thread(target=self._listen, daemon=True).start()

    def _take_signal(self, *_: object) -> None:
        if "stand by" in self.asked:  # A spare has nothing to save, and the run can do without it.
            os._exit(0)
        self.asked.add("stop")

    def send(self, message: Message | bytes) -> None:
        """Sends the supervisor a message. Plain bytes arrive among its Readings."""
        with self._sending:
            self._pipe.send_bytes(message) if isinstance(message, bytes) else self._pipe.send(message)

    def report(self, value: Any = None, busy: bool = False) -> None:
        """Shows that this rank is making progress, and hands `value`, if there is one, to the supervisor."""
        self.send(Progress(value, busy))

    def receive(self) -> Message:
        """Returns the next order. Those that came before a fence are still given."""
        if isinstance(order := self._orders.get(), Fence):
            raise Halted
        return order

    def require_unfenced(self) -> None:
        if self.fenced:
            raise Halted

    def _listen(self) -> None:
        try:
            while True:
                match message := self._pipe.recv():
                    case Request(wish, wanted):
                        (self.asked.add if wanted else self.asked.discard)(wish)
                    case Break():
                        self._break_world()
                    case Fence():
                        self.fenced = True
                        self._orders.put(message)
                        self.send(Fenced())
                    case _:
                        self._orders.put(message)
        except Exception as error:
            if not isinstance(error, EOFError | OSError):
                log_error(f"worker {self.number}", error)
            os._exit(1)

    def perform(self, task: Task) -> None:
        """Serves Supervisor.call(). After an error it keeps its connections, so that no peer fails only for that."""
        log_to(task.log)
        try:
            if not dist.is_initialized():
                self.enter_world(0, self.number, self.world_size, COLLECTIVE_TIMEOUT.total_seconds())
            result = task.function(self, *task.args)
            sys.stdout.flush()
            self.send(Result(result))
        except Exception as error:
            self.send(Failed("oom" if is_out_of_memory(error) else "crash", log_error(f"rank {self.rank}", error)))
            return
        # The next task must measure what a new process would. Kept graphs would compile its shapes as dynamic ones.
        del result
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    def enter_world(self, generation: int, rank: int, world_size: int, connect_s: float) -> None:
        """Joins a world. Until connected(), groups time out after `connect_s`, in case a peer has died."""
        self.require_unfenced()
        self.rank, self.world_size = rank, world_size
        store = open_store(self._launch, f"world-{generation}")
        store.set_timeout(timeout := timedelta(seconds=connect_s))
        restart_group_names()
        start_world(self.device.type, self.device.index, store=store, rank=rank, world_size=world_size, timeout=timeout)

    def connected(self) -> None:
        for group in live_groups():
            group.set_timeout(COLLECTIVE_TIMEOUT)
        # A group's end waits for its collectives, and such a receive for its timeout.
        threading.Thread(target=self._retired.clear, daemon=True).start()
        self._retired = []
        self.require_unfenced()

    def _break_world(self) -> None:
        """Makes every collective fail, until the main thread has come out. That may be making new groups."""
        while True:
            unwound = self._unwound.is_set()
            for group, backend in live_groups().items():
                if backend == "gloo":
                    _close_pairs(group)
            if isinstance(self.transport, _Interruptible) and not self.transport.given_up.done():
                self.transport.given_up.set_result(None)
            if self.device.type == "cuda" and dist.is_initialized():
                try:
                    _abort_communicators(self.transport)
                except RuntimeError as error:  # The supervisor ends this worker if it stays that way.
                    log_error(f"worker {self.number}", error)
                    time.sleep(1)
                    continue
            if unwound:
                break
            self._unwound.wait(0.05)
        self._unwound.clear()
        self._broken.set()

    def await_break(self) -> None:
        """Waits for the Break. A worker that failed keeps its connections until then, so that no peer fails too."""
        self._unwound.set()
        self._broken.wait()
        self._broken.clear()

    def leave_world(self) -> None:
        """Leaves the world after await_break(). It raises if the device has failed."""
        if dist.is_initialized():
            self._retired += live_groups()
            dist.destroy_process_group()
        if isinstance(self.transport, _Interruptible):
            self.transport.waiter.shutdown(wait=False)
            self.transport = _Interruptible()
        gc.collect()
        synchronize(self.device)
        while not self._orders.empty():
            self._orders.get()
        self.fenced = False
        self.asked &= {"stop"}


def _abort_communicators(transport: Transport) -> None:
    """Aborts all at once, since an abort waits for its stream, whose kernel may be queued behind another's.

    NCCL wants no thread inside it during an abort, so this waits for a launch to return, and keeps the next one out.
    A launch that does not return is stuck behind a kernel that only the abort can end, as when torch's watchdog aborts.
    """
    groups = [group for group, backend in live_groups().items() if backend != "gloo"]
    locked = transport.launching.acquire(timeout=LAUNCH_S)
    try:
        with ThreadPoolExecutor(max(len(groups), 1)) as pool:
            list(pool.map(lambda group: group.abort(), groups))
        abort_world()
    finally:
        if locked:
            transport.launching.release()


def _close_pairs(group: Any) -> None:
    """gloo has no abort. But a receive that times out closes all of a group's connections, and fails what waits."""
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, UNSENT_TAG).wait(timedelta(milliseconds=1))


def run_worker(launch: Launch, number: int, pipe: Connection) -> None:
    set_up_process(launch, number)
    worker, task = Worker(launch, number, pipe), launch.task
    try:
        if launch.device_type == "cuda":
            torch.cuda.set_device(worker.device)
        torch.ones(1, device=worker.device).sum().item()  # A device that is still broken must not disturb the others.
        if launch.preload:  # Its server has left out these modules, because they start CUDA.
            worker.report(busy=True)
            for module in launch.preload:
                importlib.import_module(module)
            worker.report()
        if task.lasting:
            task.function(worker, *task.args)
        while not task.lasting:
            worker.perform(task)
            task = cast(Task, worker.receive())
    except Exception as error:
        what = log_error(f"worker {number}", error)
        if is_out_of_memory(error) and not task.lasting:
            worker.send(Failed("oom", what))
            worker.receive()  # Its supervisor ends it.
        worker.send(Lost(what))
    os._exit(1)
