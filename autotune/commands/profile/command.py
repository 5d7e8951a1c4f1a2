"""Measures a job's profile, and prints its main figures."""

import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from autotune.job import JobData, make_request, place, profile_job, size_check
from autotune.report.display import Display
from autotune.strategy import BlockStrategy
from autotune.study.full_disk import naming_a_full_disk
from profiles.data.sample import open_sample
from profiles.format import load_profile
from trainer.files import require_replaceable, require_writable, write_record
from trainer.models.finding import find_model
from trainer.run.config.settings import Settings, data_settings
from trainer.units import format_bytes, format_seconds
from trainer.workers.cluster import Cluster
from trainer.workers.shared import require_shared
from trainer.workers.supervisor import Supervisor


def profile(cluster: Cluster | None, model: str, given: Settings, out: Path, trusted: bool) -> None:
    display, settings, lora = Display(), data_settings(vars(given)), given.lora()
    with naming_a_full_disk(out.parent), ExitStack() as stack, Supervisor(cluster) as supervisor:
        own, asked = JobData(settings, out.parent, display.bar), (given.nproc, given.seq_len, given.global_batch)
        request = make_request(
            cluster,
            model,
            *asked,
            0,
            False,
            trusted,
            lora=lora,
            data=own,
            tokens=given.batch_tokens,
            quantize=given.quantize,
        )
        require_writable(out.parent)
        require_replaceable(out, load_profile, "a profile")
        log = out.with_name(f"{out.name}.log")
        kept = log.exists()
        data = None
        if settings.data:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".tokens-", dir=out.parent)))
            data = open_sample(
                own.sources,
                settings,
                request.source,
                request.size,
                request.world_size,
                scratch,
                len(request.hosts) > 1,
                display.bar,
            )
        if data and request.source.shape.routed:  # Only the stored routers send these tokens where training will.
            source = find_model(
                model,
                True,
                trusted,
                size_check(request.hosts, request.device_type, None),
                lora,
                quantize=given.quantize,
            ).with_vocabulary(request.source.shape.vocabulary)
        else:  # The folder may hold no weights yet.
            source = replace(request.source, folder=None)
        request = replace(request, source=source)
        require_shared(supervisor, [*source.paths, *(data.data.paths if data else ())], None)
        result = profile_job(supervisor, place(supervisor, request, data=data), log, display)
        write_record(out, result)
    if not kept:
        with suppress(OSError):
            log.unlink()
    print(result.hardware.summary)
    if data:
        print(f"  Timed on {data.words}.")
    if result.speeds:
        print(f"  The ranks differ in speed: {result.speeds}")
    for link in result.links:
        speed = f"latency {link.latency_s * 1e6:,.0f} µs, {format_bytes(link.bandwidth_bytes_per_s)}/s"
        print(f"  {link.op:<15} {link.among}: {speed}")
    for block in request.source.shape.classes:
        timed = [sample for sample in result.blocks if sample.block == block and not sample.recompute]
        for degree, split in sorted({(sample.degree, sample.split) for sample in timed}):
            same = (sample for sample in timed if (sample.degree, sample.split) == (degree, split))
            sample = max(same, key=lambda s: (s.tokens, s.units))
            print(
                f"  {block:<15} {BlockStrategy.of(degree, split).words[0]}, {sample.tokens} tokens: "
                f"{format_seconds((sample.forward_s or 0) + (sample.backward_s or 0))}, "
                f"keeps {format_bytes(sample.saved_bytes)}"
            )
    print(f"Saved the profile to {out}.")
