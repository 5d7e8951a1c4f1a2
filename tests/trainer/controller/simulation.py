"""A stand-in for the run's driver, with a fake clock, pretend workers and no disk."""

from collections import defaultdict
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from tests.tiny import make_model
from trainer import Plan
from trainer.models.describe import describe
from trainer.resilience.fallback import Fallbacks
from trainer.run import protocol
from trainer.run.config.settings import Settings
from trainer.run.controller import orders
from trainer.run.controller.policy import decide
from trainer.run.controller.state import RunState
from trainer.run.controller.tuner import Assignment
from trainer.workers.membership import Membership
from trainer.workers.messages import Fault, Faulted, Request, Standing

ROWS, SEQ_LEN, OUT = 12, 8, Path("out")


@cache
def tiny_shape():
    return describe(make_model())


class Simulation:
    """A step, an order to the world and a round of listening each take a second. So does a worker's start.

    `turns` has the (plan's fields, steps) that a tuner assigns, one by one. Its last stays for good.
    """

    def __init__(self, plan, steps=10, turns=(), limit_bytes=2**40, checks_fallbacks=False, **settings):
        plan, settings = Plan(**plan), Settings(steps=steps, **settings)
        workers = plan.world_size + settings.spares
        job = SimpleNamespace(plan=plan, settings=settings, workers=workers, rows=ROWS, seq_len=SEQ_LEN, out=OUT)
        job.source, job.data = SimpleNamespace(shape=tiny_shape()), SimpleNamespace(order=None)
        job.resumed, job.first_step, job.checkpoints = None, 0, OUT / "checkpoints"
        self.now, self.members = 0.0, Membership(range(workers))
        fallbacks = Fallbacks(plan, tiny_shape(), (ROWS, SEQ_LEN), limit_bytes, lambda hosts: ())
        facts = {"now": 0.0, "timeout_s": 1800.0, "own_devices": workers, "checks_fallbacks": checks_fallbacks}
        facts["meter"] = max if turns else None
        self.run = RunState(job, self.members, fallbacks, "cpu", (), OUT / "log", range(workers), **facts)
        self.turns = [Assignment(Plan(**fields), trial, count) for trial, (fields, count) in enumerate(turns)]
        self.orders, self.sent, self.faults, self.saved = [], [], [], set()
        self.starts_at, self.asked, self.requested = defaultdict(list), set(), set()
        self.starting, self.broken, self.hung, self.ended = set(), set(), set(), []
        self.sizes, self.trials, self.hooks = {}, {}, defaultdict(list)
        self.startable, self.emptied, self.out_of_memory = set(range(workers)), set(), False
        self.laps_s = lambda worker, step: {"work": 0.9, "wait": 0.01}
        self.link_s = lambda link: 0.001
        self.is_typical = lambda step: True

    def before(self, moment, action, *args):
        """Calls action(*args) once, before that step is made or before that kind of message or order is answered."""
        self.hooks[moment].append(lambda: action(*args))
        return self

    def _reach(self, moment):
        if self.hooks[moment]:
            self.hooks[moment].pop(0)()

    def deliver(self, event):
        for order in decide(self.run, event, self.now):
            self._carry_out(order)

    def fail(self, kind, message="planted."):
        self.faults.append(fault := Fault(kind, message))
        self.deliver(fault)

    def kill(self, *workers):
        for worker in workers:
            if had_joined := worker in self.members.alive:
                self.fail("lost", f"worker {worker} died.")
            self.members.lose(worker)
            self.deliver(orders.WorkerLost(Fault("lost", "", worker), had_joined, set(self.startable)))

    def hang(self, worker):
        self.hung.add(worker)
        self.fail("hang")

    def signal(self):
        self.deliver(orders.StopSignal(15))

    def play(self):
        result = orders.OrderResult()
        while awaited := decide(self.run, result, self.now):
            assert self.now < 10**5, "the run does not end"
            try:
                result = orders.OrderResult(self._carry_out(*awaited))
            except Exception as error:
                result = orders.OrderResult(error=error)
        self.deliver(orders.Closing())
        return self

    def given(self, kind):
        return [order for order in (*self.orders, *self.sent) if isinstance(order, kind)]

    def notes(self, kind):
        return [note for note in self.given(orders.Note) if note.kind == kind]

    def told(self, method):
        """Returns the arguments of each call of that method of the tuner."""
        return [order.args for order in self.given(orders.TellTuner) if order.method == method]

    @property
    def world_sizes(self):
        return list(self.sizes.values())

    def _pass_a_second(self):
        self.now += 1
        ended, started, self.ended, self.starting = self.ended, self.starting, [], set()
        self.kill(*ended, *started & self.broken)
        self.members.waiting |= started - self.broken
        self.deliver(orders.Tick(self.requested))

    def _carry_out(self, order):
        self.orders.append(order)
        self._reach(type(order))
        match order:
            case orders.AwaitWorkers():
                return self._take_faults()
            case orders.Ask(message):
                return self._ask(message(0) if callable(message) else message)
            case orders.Halt():
                self.kill(*self.hung)
                self._pass_a_second()
                self.asked, self.hung = set(), set()
                standing = {w: Standing(None if w in self.emptied else self.run.steps) for w in self.members.alive}
                return standing, self._take_faults()
            case orders.Listen():
                self._pass_a_second()
            case orders.Notify(_, Request(wish, wanted)):
                (self.asked.add if wanted else self.asked.discard)(wish)
            case orders.StartWorker(worker):
                self.starting.add(worker)
                self.starts_at[worker].append(self.now)
            case orders.EndWorker(worker):
                self.ended.append(worker)
            case orders.Abort(fault):
                self.fail(fault.kind, fault.message)
            case orders.ListSaved():
                return {step: Path(f"step-{step}") for step in self.saved}
            case orders.FindSaved():
                return (Path(f"step-{max(self.saved)}"), max(self.saved)) if self.saved else None
            case orders.Write("step", (report, trial)):
                self.sizes[report.step], self.trials[report.step] = len(self.members.world), trial
            case orders.Write("set_aside_diverged"):
                self.saved.remove(self.run.steps)
            case orders.AskTuner(cluster):
                assigned = self.turns.pop(0) if self.turns[1:] else self.turns[0]
                return (assigned if assigned.plan.world_size == len(cluster.workers) else None), self.out_of_memory
        return None

    def _take_faults(self):
        faults, self.faults = self.faults, []
        return faults

    def _stop_at_a_fault(self):
        if self.faults:
            raise Faulted

    def _ask(self, message):
        self._stop_at_a_fault()
        self.sent.append(message)
        self._reach(type(message))
        self._pass_a_second()
        self._stop_at_a_fault()
        answer = protocol.Done()
        match message:
            case protocol.Go():
                answer = self._train(message)
            case protocol.TryStep():
                answer = protocol.StepTried(self._report(0, self.run.steps + 1), 1000)
            case protocol.TimeLinks(best_s):
                answer = protocol.LinkTimes({link: self.link_s(link) for link in best_s})
            case protocol.Finish(True) | protocol.Join(briefing=protocol.Briefing(plan=None)):
                self.saved.add(self.run.steps)
        return dict.fromkeys(self.members.world, answer)

    def _report(self, worker, step):
        return protocol.StepReport(step, 1.0, 1.0, 1.0, self.laps_s(worker, step), 96, 96)

    def _save(self):
        self.asked.discard("save")
        self.deliver((0, protocol.Saving()))
        self._reach(protocol.Saving)
        self._stop_at_a_fault()
        self.saved.add(self.run.steps)
        self.deliver((0, protocol.Saved(self.run.steps, 0.1, 0.1, None)))

    def _train(self, go):
        settings, world, pausing = self.run.job.settings, self.members.world, False
        if go.save:
            self._save()
        while self.run.steps < min(settings.steps, settings.steps if go.until is None else go.until) and not pausing:
            self._reach(step := self.run.steps + 1)
            self._pass_a_second()
            self._stop_at_a_fault()
            pausing, reports = "pause" in self.asked, [self._report(worker, step).packed() for worker in world]
            self.deliver(orders.Reported(world, protocol.read_reports(reports), self.is_typical(step)))
            if ("save" in self.asked or settings.saves_at(step)) and step < settings.steps:
                self._save()
        return protocol.Paused(False, {})
