"""Which worker takes which rank's place."""

import random

from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import make_model
from trainer import Plan
from trainer.layout.resolving import resolve
from trainer.models.describe import describe
from trainer.resilience.assignment import RankAssignment, domains_of
from trainer.resilience.fallback import shrunk

SHAPE = describe(make_model(num_hidden_layers=4))


def staged(stages, replicas, degree):
    size = replicas * degree
    listed = [{"ranks": list(range(n * size, (n + 1) * size)), "layers": 4 // stages} for n in range(stages)]
    return resolve(Plan(world_size=stages * size, default={"tp": degree}, stages=listed), SHAPE)


def anything(_):
    return True


@given(st.sampled_from([2, 4]), st.integers(2, 4), st.integers(0, 10**6))
def test_damaged_groups_share_as_few_replicas_as_the_simulation_assumes(stages, replicas, seed):
    rng, layout = random.Random(seed), staged(stages, replicas, 3)
    everyone = set(range(layout.world_size))
    assignment, present = RankAssignment(domains_of(layout), [worker // 3 for worker in everyone]), set(everyone)
    for lost in rng.sample([worker for worker in everyone if worker % 3], 5):
        slots = assignment.arrange(present := present - {lost}, anything)
        world, after = list(slots), next(shrunk(layout, list(slots.values()), 12))
        assert set(world) == present
        groups = [after.groups[layer[0].name] for layer in SHAPE.layers[:: 4 // stages]]
        assert all(len({world[rank] // 3 for rank in group}) == 1 for own in groups for group in own)
        sizes = sorted(len(group) for own in groups for group in own)
        assert sorted(min(map(len, replica)) for replica in zip(*groups, strict=True)) == sizes[::stages]
    assert len(assignment.arrange(everyone, anything)) == layout.world_size


def test_a_first_loss_moves_no_group_to_another_stage():
    layout = staged(2, 3, 2)
    slots = RankAssignment(domains_of(layout), [0] * 12).arrange(set(range(12)) - {6}, anything)
    assert list(slots) == [0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 7]


def test_a_spare_serves_on_its_own_host_or_with_a_whole_group():
    def assignment(*spares):
        return RankAssignment(domains_of(staged(1, 2, 2)), [0, 0, 1, 1, *spares])

    assert list(assignment(1).arrange({0, 1, 3, 4}, anything)) == [0, 1, 4, 3]
    assert list(assignment(2).arrange({0, 1, 3, 4}, anything)) == [0, 1, 3]
    assert list(assignment(2, 2).arrange({0, 1, 3, 4, 5}, lambda workers: 3 in workers)) == [0, 1, 3]
    assert list((moved := assignment(2, 2)).arrange({0, 1, 3, 4, 5}, anything)) == [0, 1, 4, 5]
    assert not moved.has_room([0, 1, 4, 5], {2, 3}, anything)
    assert list(moved.arrange({0, 1, 2, 3, 5}, anything)) == [0, 1, 2, 3]


@given(st.integers(0, 10**6))
def test_with_no_spares_every_worker_that_returns_has_its_slot_again(seed):
    rng, hosts = random.Random(seed), [0, 0, 0, 0, 1, 1, 2, 2]
    assignment = RankAssignment(domains_of(staged(1, 4, 2)), hosts)
    for _ in range(6):
        present = set(rng.sample(range(8), rng.randint(1, 8)))
        assert assignment.arrange(present, anything) == {worker: worker for worker in present}
