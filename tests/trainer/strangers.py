"""What the tests of the job's key send, in a module that workers can import quickly."""

import os

from trainer.comm.world import gathered


class Trace:
    """Whoever unpickles this makes the folder `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def gather_ranks(worker):
    return gathered(worker.rank)
