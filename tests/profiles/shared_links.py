"""Once this is imported, CPU ranks time each collective once a session. That is most of a tiny model's profile."""

import torch.distributed as dist

from profiles import collectives, measure
from tests.trainer.once import recall, store


def timed_once(measure_links):
    def timed(worker, *args):
        if worker.device.type != "cpu":
            return measure_links(worker, *args)
        key = measure_links.__name__, worker.world_size, args
        # Another test may store it at any moment, so one rank looks for all.
        dist.broadcast_object_list(found := [None if worker.rank else recall(key)])
        if found[0] is not None:
            return found[0]
        store(key, result := measure_links(worker, *args))  # Every rank has the same.
        return result

    return timed


measure.measure_sweep = timed_once(collectives.measure_sweep)
measure.measure_overlap = timed_once(collectives.measure_overlap)
