"""One worker's part of a training run: it joins world after world, and follows its orders there."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from trainer.batch import Batch, read_batch
from trainer.checkpoint.base import named_base
from trainer.comm.clock import Stopwatch
from trainer.comm.groups import relay
from trainer.comm.world import synchronize, weight_bytes
from trainer.data.batches import StepRows
from trainer.data.checked import DataChanged
from trainer.data.order import random_batches
from trainer.engine.engine import Commit, Engine, StepResult
from trainer.errors import NotFinite
from trainer.layout.resolving import resolve
from trainer.layout.tokens import rows_needed
from trainer.run import protocol
from trainer.run.config.data import as_batch
from trainer.run.config.prepare import TrainingJob
from trainer.run.worker.adamw import equal_tails, make_optimizer
from trainer.run.worker.elastic import SurvivingState, into_held, take_over
from trainer.run.worker.evaluation import Evaluator
from trainer.run.worker.faults import report_fault
from trainer.run.worker.guard import Guard
from trainer.run.worker.probe import probe_links
from trainer.run.worker.references import References
from trainer.run.worker.saving import Saves
from trainer.workers.messages import Hello, Result, Standing
from trainer.workers.worker import Halted, Worker


def work(worker: Worker, job: TrainingJob) -> None:
    loop = _Loop(worker, job)
    worker.send(Hello())
    while True:
        try:
            loop.follow_orders()
        except Halted:
            pass
        except Exception as error:
            report_fault(worker, error)
        worker.await_break()
        steps = loop.stand_down()
        worker.leave_world()
        if "stop" in worker.asked:
            worker.send(protocol.Signalled())
        worker.send(Standing(steps))


class _Loop:
    def __init__(self, worker: Worker, job: TrainingJob) -> None:
        self._worker, self._job, self._rank = worker, job, 0
        # The state is in `_engine` from Go until the next Join, and in `_held` from then until the next Go.
        self._engine: Engine | None = None
        self._held: SurvivingState | None = None
        self._incoming: Engine | None = None
        self._guard, self._saves = Guard(worker, job), Saves(worker, job)
        self._batches, self._evaluator = job.data.batches(), Evaluator(worker, job, self._batch_of)
        self._references = References(worker, job) if job.data.pairs else None
        self._ahead: tuple[int, Batch] | None = None  # This is a step's batch that was read early, with its number.

    def follow_orders(self) -> None:
        worker = self._worker
        while True:
            match order := worker.receive():
                case protocol.Join():
                    worker.report(busy=True)
                    self._join(order)
                case protocol.Call(function, args):
                    worker.report(busy=True)
                    value = function(worker, *args)
                    worker.require_unfenced()
                    worker.send(Result(value))
                case protocol.TryStep(meter):
                    assert self._incoming
                    worker.send(self._try_step(self._incoming, meter))
                case protocol.Reshare(shares):
                    assert self._engine
                    self._engine.reshare(relay(worker.transport, shares, worker.device))
                    worker.send(protocol.Done())
                case protocol.Go():
                    self._engine, self._incoming, self._held = self._incoming or self._engine, None, None
                    assert self._engine
                    self._train(self._engine, order)
                case protocol.TimeLinks(best_s):
                    worker.send(protocol.LinkTimes(probe_links(best_s, worker.device, worker.transport)))
                case protocol.Settle():
                    self._saves.wait(self._engine)
                    worker.send(protocol.Done())
                case protocol.Finish(save):
                    worker.report(busy=True)
                    worker.send(protocol.Done(self._finish(save)))
                case _:
                    raise TypeError(f"{order!r} is no order of a training run.")

    def stand_down(self) -> int | None:
        """Returns the step of the state that this worker holds."""
        self._saves.wait(self._engine)  # It must not write into the next world's checkpoint.
        self._incoming = None
        return self._engine.steps if self._engine else self._held.header["step"] if self._held else None

    def _update(self, result: StepResult) -> None:
        if self._engine and self._engine.model.zero.uploaded:
            self._saves.wait(self._engine)
        engine, self._engine = self._engine, None  # If the update fails, it may be half done.
        assert engine
        with equal_tails(engine.optimizer):
            engine.apply(result)
        self._engine = engine

    def _take_state(self, order: protocol.Join) -> SurvivingState | None:
        if not order.holds:
            self._engine = self._held = None
        if engine := self._engine:
            if order.last and engine.steps < order.last[0]:
                self._update(StepResult(*order.last[1:]))
            self._engine = None  # If this fails, the state may be half taken apart.
            self._held = into_held(engine)
        return self._held

    def _join(self, order: protocol.Join) -> None:
        worker, job, self._rank = self._worker, self._job, order.rank
        shape, settings, held = job.source.shape, job.settings, self._take_state(order)
        self._guard = Guard(worker, job)
        worker.asked.discard("stand by")
        gc.collect()
        torch.cuda.empty_cache()  # NCCL cannot use what torch has cached.
        worker.enter_world(order.generation, self._rank, order.world_size, order.connect_s)
        briefing: protocol.Briefing = relay(worker.transport, order.briefing, worker.device)
        plan, source = briefing.plan, briefing.source
        if not plan:
            assert held and isinstance(source, protocol.Source)
            worker.send(protocol.Done(self._saves.rescue(held, source, briefing.checkpoints, self._guard)))
            return
        if isinstance(source, protocol.Source) and source.plan != plan and worker.device.type == "cuda":
            torch.compiler.reset()  # Kept graphs would compile the new plan's shapes as dynamic ones.
        if held:
            new_bytes = resolve(plan, shape).state_bytes(weight_bytes(worker.device.type))[self._rank]
            held.make_room(new_bytes, worker.device)
            torch.cuda.empty_cache()
        optimizer = partial(make_optimizer, settings=settings)
        # The device is given, so that the engine makes no world of its own if an abort has just ended this one.
        engine = Engine(
            job.source,
            plan.model_copy(update={"batch_tokens": job.plan.batch_tokens}),
            optimizer,
            settings.max_grad_norm or None,
            seed=settings.seed,
            device=worker.device,
            transport=worker.transport,
            load=False,
        )
        engine.checkpoints.connect()
        engine.checkpoints.guard = job.lease.require_in_place
        if shape.adapters and job.source.folder:
            engine.checkpoints.base = named_base(job.source, job.identity["start_weights"])
        engine.watch_experts(settings.router_bias_rate or 0.0)
        worker.connected()
        if self._references:
            self._references.complete(engine)
        if isinstance(source, protocol.Source):
            self._guard.compare_held(held, before := resolve(source.plan, shape), source.ranks)
            take_over(engine, held, before, source.ranks)
        elif source:
            index = engine.checkpoints.restore(source)
            engine.steps, engine.seed = index.step, index.seed
        elif not engine.state.has_start_weights:
            engine.load_start_weights()
        engine.fill_replica()
        worker.require_unfenced()
        self._incoming = engine
        worker.send(protocol.Ready())

    def _try_step(self, engine: Engine, meter: protocol.PeakMeter) -> protocol.StepTried:
        worker, commits = self._worker, list[Commit]()
        worker.report(busy=engine.model.fused)
        if self._held:
            self._held.to_host()
        watch = Stopwatch(worker.device)
        if self._job.settings.evaluates and not engine.steps:
            self._evaluate(engine, watch)
        start = time.monotonic()
        batch = self._begin_step(engine, watch)
        peak_bytes = meter(engine, lambda: commits.append(engine.forward_backward(batch)))
        engine.comm.watch, result = None, commits[0].result
        worker.require_unfenced()
        with equal_tails(engine.optimizer):
            engine.apply(result)
        synchronize(worker.device)
        worker.require_unfenced()
        report = _report_of(engine.steps, commits[0], time.monotonic() - start, _by_cause(watch), batch)
        return protocol.StepTried(report, peak_bytes)

    def _begin_step(self, engine: Engine, watch: Stopwatch) -> Batch:
        batch = self._next_batch(engine)
        watch.mark("data")
        for group in engine.optimizer.param_groups:
            group["lr"] = self._job.settings.lr_at(engine.steps + 1)
        engine.comm.watch = watch
        return batch

    def _train(self, engine: Engine, order: protocol.Go) -> None:
        worker, settings = self._worker, self._job.settings
        if engine.model.fused:
            worker.report(busy=True)
        pausing, watch = False, Stopwatch(worker.device)
        if order.evaluate or (settings.evaluates and not engine.steps and order.until != 0):
            self._evaluate(engine, watch)
        if order.save:
            self._checked_save(engine, watch)
        committed = time.monotonic()

        def votes() -> list[bool]:
            if worker.device.type == "cuda":  # All of the step is launched, so the host would only wait.
                self._look_ahead(engine)
            return [bool(worker.asked & {"pause", "stop"}), "save" in worker.asked]

        until = settings.steps if order.until is None else min(settings.steps, order.until)
        while engine.steps < until and not pausing:
            step, sketch = engine.steps + 1, None
            if settings.audits_at(step):
                sketch = self._guard.rehearse(engine, self._next_batch)
                watch.mark("checks")
            commit = engine.forward_backward(batch := self._begin_step(engine, watch), votes)
            engine.comm.watch, result, (pausing, overdue) = None, commit.result, commit.votes
            worker.require_unfenced()
            if sketch is not None:
                self._guard.audit(engine, sketch, result.loss)
                watch.mark("checks")
            if not math.isfinite(result.loss + result.grad_norm):  # That may be a flipped bit's doing.
                self._guard.compare(engine)
            engine.require_finite(result)
            self._saves.after_finite_step(engine)
            laps_s, watch, now = _by_cause(watch), Stopwatch(worker.device), time.monotonic()
            worker.send(_report_of(step, commit, now - committed, laps_s, batch).packed())
            self._update(result)
            watch.mark("update")
            committed = now
            if settings.evaluates_at(step):
                committed += self._evaluate(engine, watch)
            if (overdue or settings.saves_at(step)) and step < settings.steps:
                self._checked_save(engine, watch)
            elif settings.compares_at(step):
                self._guard.compare(engine)
                watch.mark("checks")
        worker.send(protocol.Paused("stop" in worker.asked, _by_cause(watch)))

    def _batch_of(self, rows: StepRows) -> Batch:
        batch = as_batch(rows, self._job.source.shape)
        return self._references.attach(batch) if self._references else batch

    def _next_batch(self, engine: Engine, needed: Callable[[int], list[int]] | None = None) -> Batch:
        job, shape = self._job, self._job.source.shape
        if self._ahead and self._ahead[0] == engine.steps:
            return self._ahead[1]
        if self._batches:
            return self._batch_of(self._batches.read(engine.steps, needed or partial(self._needed, engine)))
        ids = next(random_batches(shape.vocabulary, job.rows, job.seq_len, job.settings.seed, engine.steps))
        return read_batch({"input_ids": ids}, shape)

    def _look_ahead(self, engine: Engine) -> None:
        """Reads and places the next step's documents. Plain rows need neither, and are read only where they run."""
        job, step = self._job, engine.steps + 1
        if self._batches and job.data.training and (job.data.training.chats or job.data.separator is not None):
            with suppress(DataChanged):  # This step is sound, and the next one will raise it.
                self._ahead = step, self._batch_of(self._batches.read(step))
                engine.divide.look_ahead(self._ahead[1])

    def _needed(self, engine: Engine, rows: int) -> list[int]:
        return rows_needed(engine.layout, self._rank, rows, self._job.seq_len)

    def _checked_save(self, engine: Engine, watch: Stopwatch) -> None:
        self._guard.before_saving(engine, self._next_batch)
        watch.mark("checks")
        self._saves.start(engine)
        watch.mark("checkpoint")

    def _evaluate(self, engine: Engine, watch: Stopwatch) -> float:
        """Returns the time that it took."""
        start, loss = time.monotonic(), self._evaluator.evaluate(engine, partial(self._needed, engine))
        if saving := self._evaluator.keep_if_best(engine, loss):
            self._saves.follow(saving, lambda problem: protocol.BestUnsaved(problem) if problem else None)
        self._worker.report(busy=engine.model.fused)
        watch.mark("evaluation")
        return time.monotonic() - start

    def _require_sound(self, engine: Engine) -> None:
        """No later step will show whether the last update ruined the weights, so the next batch is tried on them."""
        loss = engine.forward_backward(self._next_batch(engine)).result.loss
        self._worker.require_unfenced()
        if not math.isfinite(loss):
            raise NotFinite(
                f"After step {engine.steps} the loss is {loss}, so nothing is saved. Try a lower learning rate."
            )

    def _finish(self, save: bool) -> str | None:
        """Checks the state and saves it. Returns what could not be saved, if anything."""
        engine = self._engine
        assert engine
        engine.checkpoints.wait()
        self._guard.before_saving(engine, self._next_batch)
        self._worker.report(busy=True)
        if engine.steps == self._job.settings.steps:
            self._require_sound(engine)
        return self._saves.finish(engine, save)


def _report_of(step: int, commit: Commit, time_s: float, laps_s: dict[str, float], batch: Batch) -> protocol.StepReport:
    result, counts = commit.result, (batch.tokens, batch.labels, commit.spread, commit.figures)
    return protocol.StepReport(step, result.loss, result.grad_norm, time_s, laps_s, *counts)


def _by_cause(watch: Stopwatch) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for (cause, *_), lap_s in watch.laps_s():
        seconds["wait" if cause in ("tp", "gradient", "pipeline") else cause] += lap_s
    return dict(seconds)
