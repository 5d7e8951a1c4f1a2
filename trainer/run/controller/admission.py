"""A run's workers on their hosts: which of them form the next world, and which stand by."""

from itertools import accumulate, pairwise

from trainer.resilience.assignment import Seating, domains_of
from trainer.run.config.prepare import TrainingJob
from trainer.run.controller.state_location import Whereabouts
from trainer.workers.messages import Request
from trainer.workers.supervisor import Supervisor


class Usher:
    def __init__(
        self, job: TrainingJob, hosts: tuple[int, ...], tunes: bool, supervisor: Supervisor, state: Whereabouts
    ) -> None:
        """`hosts` has the number of workers on each, and may be empty for one."""
        self._group, self._members, self._state = supervisor.group, supervisor.members, state
        self.hosts = [host for host, count in enumerate(hosts) for _ in range(count)]  # By worker.
        self.hosts += [len(hosts)] * (job.workers - len(self.hosts))
        ends = sorted({min(end, job.plan.world_size) for end in (*accumulate(hosts, initial=0), job.workers)})
        whole_hosts = [tuple(range(*pair) for pair in pairwise(ends))]  # A tuner's groups may be that wide.
        self._seating = Seating(whole_hosts if tunes else domains_of(state.layout), self.hosts)

    @property
    def world(self) -> tuple[list[int], list[int]]:
        """Each rank's seat, and its host."""
        return list(self._members.seats.values()), [self.hosts[worker] for worker in self._members.world]

    def regroup(self) -> None:
        self._members.regroup(self._seating.arrange(self._members.present, self._state.suffice))
        self._group.tell(self._members.spares, Request("stand by"))

    def turn_away(self) -> bool:
        """If there is no seat for the workers that have come, they become spares. Returns whether any did."""
        members = self._members
        if not members.waiting or self._seating.has_room(members.world, members.present, self._state.suffice):
            return False
        self._group.tell(members.waiting, Request("stand by"))
        members.stand_by()
        return True
