"""What the supervisor, its workers and their servers tell each other. A training run adds run/protocol.py."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, dataclass_transform, get_args

from trainer.workers.cluster import Placement

# After "diverged" and "fatal" a run ends with no save, since the weights may be the cause. After "stop" it saves.
# Of several faults at once, the earliest here is the best explanation: a lost worker makes its healthy peers raise.
FaultKind = Literal["diverged", "fatal", "stop", "corrupt", "lost", "oom", "crash", "hang"]


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    message: str
    worker: int = 0


def main_cause(faults: list[Fault]) -> Fault:
    return min(faults, key=lambda fault: get_args(FaultKind).index(fault.kind))


class Faulted(Exception):
    """The world cannot go on. `Supervisor.faults` says why."""


@dataclass_transform()
class Message:
    from_thread: ClassVar[bool] = False  # If so, it does not show that the worker's main thread is alive.

    def __init_subclass__(cls) -> None:
        dataclass(cls)


class Answer(Message):
    """The message with which a worker ends an order."""


class Task(Message):
    """Calls function(worker, *args), which must be importable by name. The answer is a Result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    log: Path
    lasting: bool = False  # It makes its own worlds, follows orders of its own, and never returns.

    def sealed(self) -> "Task":
        """Returns the same task in a form that can be unpickled without importing its function and arguments."""
        return replace(self, function=_call_pickled, args=(pickle.dumps((self.function, self.args)),))

    def unsealed(self) -> "Task":
        """Undoes sealed(), and so imports them."""
        function, args = pickle.loads(*self.args)
        return replace(self, function=function, args=args)


def _call_pickled(worker: Any, pickled: bytes) -> Any:
    function, args = pickle.loads(pickled)
    return function(worker, *args)


class Result(Answer):
    value: Any


class Hello(Answer):
    """A lasting task sends this once the worker's device works."""


class Request(Message):
    """Changes Worker.asked, without waiting for the order in progress."""

    wish: Literal["pause", "save", "stand by"]
    wanted: bool = True


class Fence(Message):
    """Has a worker trust no collective that ends from now on, and answer Fenced."""


class Fenced(Answer):
    from_thread = True


class Break(Message):
    """Has a worker fail every collective, leave the world, and answer Standing."""


class Standing(Answer):
    step: int | None  # The step of the state that the worker still holds, if it holds any.


class Progress(Message):
    value: Any = None
    busy: bool = False  # Its next message may take long: it loads, compiles, or waits for the disk.


class Readings(Message):
    """These are one round's messages that came as plain bytes. Every rank sends one in every step, and those would
    take too long to unpickle. Each begins with a zero byte, which no pickle does."""

    workers: list[int]
    records: list[bytes]


class Failed(Message):
    kind: FaultKind
    what: str  # It ends a sentence that begins with the worker's name, as in Lost.


class Lost(Message):
    """The last message from a worker, or about it."""

    what: str


class Launch(Message):
    """Tells a server of the workers that it may be asked to fork, until a Release."""

    task: Task  # Their first task. It travels sealed, since the server must choose what it imports.
    world_size: int
    device_type: str
    preload: tuple[str, ...]  # Modules that they need. The server imports those that do not start CUDA.
    stopped_s: float  # A worker that a signal has stopped for this long is lost.
    placement: Placement | None = None  # In a cluster, a server has one worker, which is placed so.
    store: tuple[str, int, str] | str = ""  # Where the workers meet: an address, a port and a prefix, or a file.
    key: bytes = field(default=b"", repr=False)  # It signs their collectives' objects. An agent has it already.


class Fork(Message):
    """Has a server start a worker, and answer with its pid."""

    worker: int


class End(Message):
    """Has a server kill a worker if it still lives, and answer with how it ended."""

    worker: int


class LogStack(Message):
    """Has a server make a worker log its stack, and answer."""

    worker: int


class Release(Message):
    """Has a server end its workers, and answer."""
