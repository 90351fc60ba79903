"""The scheduler under random events, with model trainers and workers that check what they are told."""

import random
from collections import deque

import pytest

from ringfeed_server.claims import Announce
from ringfeed_server.jobs import Filled
from ringfeed_server.ledger import PlannedRun
from ringfeed_server.scheduler import CloseSlot, Scheduler, Start
from ringfeed_shared.errors import MemoryBudgetError
from ringfeed_shared.plan import Plan, Recipe, cut
from ringfeed_shared.protocol import NO_LIMIT, Description, Failed, Join, Seek, Want


class Reader:
    def __init__(self, id, dataset, recipe, length):
        self.id, self.dataset, self.recipe, self.length = id, dataset, recipe, length
        self.serial = self.finished = self.units_read = 0
        self.inbox, self.kept = deque(), {}


class World:
    def __init__(
        self, seed, memory, makes="rows", length=500, row_bytes=2000, width=2, seconds_per_unit=1e-5
    ):
        self.random, self.memory = random.Random(seed), memory
        self.description = Description(length, "", "", makes, row_bytes)
        self.seconds_per_unit = seconds_per_unit
        self.scheduler = Scheduler(memory, width, expects_others=True)
        self.readers, self.jobs, self.contents = {}, {}, {}
        self.never_again, self.closed = set(), set()
        self.units_made = self.serials = 0
        for _ in range(width + 1):
            self.spawn()

    def spawn(self):
        self.serials += 1
        self.scheduler.worker_started(self.serials, 0)

    def join(self, batch_size, dataset="a", readonly=False, **recipe):
        self.serials += 1
        reader = Reader(b"%d" % self.serials, dataset, Recipe(batch_size, **recipe), self.description.length)
        self.scheduler.trainer_joined(
            reader.id, dataset, self.description, Join(reader.recipe, None, readonly)
        )
        self.readers[reader.id] = reader
        self.seek(reader, 0, 0)
        return reader

    def seek(self, reader, epoch, start):
        reader.serial += 1
        reader.cuts, reader.full = (cut(reader.length, at, reader.recipe) for at in (start, 0))
        reader.epoch, reader.unit, reader.finished = epoch, reader.cuts.first, 0
        reader.inbox.clear()
        seek = Seek(
            reader.serial, Plan(epoch, start, reader.cuts), reader.unit, reader.full, tuple(reader.kept)
        )
        self.scheduler.trainer_sought(reader.id, seek)
        self.want(reader)

    def want(self, reader, **more):
        self.scheduler.trainer_wants(reader.id, Want(NO_LIMIT, 0, reader.finished, **more))
        self.decide()

    def leave(self, reader):
        self.never_again.update(self.slots_seen_by(reader))
        del self.readers[reader.id]
        self.scheduler.trainer_left(reader.id)
        self.decide()

    def slots_seen_by(self, reader):
        return {each.slot for each in (*reader.inbox, *reader.kept.values()) if not isinstance(each, Failed)}

    def read(self, reader, keep=False):
        if not reader.inbox:
            return
        ready = reader.inbox.popleft()
        assert ready.begin <= reader.unit < ready.end
        if not isinstance(ready, Failed):
            job, end = self.contents[ready.slot]
            assert (job.dataset, job.task.plan.epoch) == (reader.dataset, reader.epoch)
            assert (job.task.begin, end) == (ready.begin, ready.end) and job.recipe[1:5] == reader.recipe[1:5]
            if self.description.makes != "rows":
                assert job.task.plan.cuts.edge(job.task.plan.cuts.step_at(reader.unit)) == reader.unit
                assert end == reader.cuts.edge(reader.cuts.step_at(end)) and job.recipe == reader.recipe
        reader.units_read += min(ready.end, reader.cuts.end) - reader.unit
        reader.unit, reader.finished = ready.end, reader.finished + 1
        if reader.unit >= reader.cuts.end:
            reader.epoch, reader.cuts, reader.unit = reader.epoch + 1, reader.full, reader.full.first
        if isinstance(ready, Failed):
            self.want(reader)
        elif keep and ready.access != "copy":
            reader.kept[ready.run] = ready
            self.want(reader)
        else:
            self.want(reader, released=(ready.run,))

    def let_go(self, reader, retire):
        if reader.kept:
            run, ready = reader.kept.popitem()
            if retire:
                self.never_again.add(ready.slot)
            self.want(reader, **{"retired" if retire else "released": (run,)})

    def complete(self, worker, early=False, failed=False):
        job = self.jobs.pop(worker)
        (_, _, cuts), begin, end = job.task[:3]
        if early:
            end = self.random.randint(begin + 1, end)
            end = end if self.description.makes == "rows" else cuts.edge(cuts.step_at(end - 1) + 1)
        self.contents[job.slot] = job, end
        self.units_made += end - begin
        used = (end - begin) * self.description.row_bytes
        assert used <= job.size
        self.scheduler.worker_replied(
            worker, Filled(end, job.size, used, (end - begin) * self.seconds_per_unit, failed)
        )
        self.decide()

    def kill(self, worker):
        self.jobs.pop(worker, None)
        self.scheduler.worker_died(worker, "died", self.random.choice([0, 0, 2]))
        self.spawn()
        self.decide()

    def decide(self):
        for instruction in self.scheduler.decide():
            if isinstance(instruction, Start):
                slot = instruction.job.slot
                assert instruction.worker not in self.jobs
                assert slot not in self.never_again and slot not in self.closed and not self.seers(slot)
                assert slot not in [job.slot for job in self.jobs.values()]
                self.jobs[instruction.worker] = instruction.job
                self.contents.pop(slot, None)
            elif isinstance(instruction, Announce):
                self.check_announcement(self.readers[instruction.trainer], instruction.message)
            elif isinstance(instruction, CloseSlot):
                assert not self.seers(instruction.slot)
                assert instruction.still_seen or instruction.slot not in self.never_again
                self.closed.add(instruction.slot)
        self.audit()

    def check_announcement(self, reader, ready):
        assert ready.serial == reader.serial
        if not isinstance(ready, Failed):
            assert ready.slot in self.contents and ready.slot not in self.closed
            assert all(each.access != "own" for each in self.seers(ready.slot))
            assert ready.access != "own" or not (self.seers(ready.slot) or ready.slot in self.never_again)
        reader.inbox.append(ready)

    def seers(self, slot):
        told = (each for reader in self.readers.values() for each in (*reader.inbox, *reader.kept.values()))
        return [each for each in told if getattr(each, "slot", None) == slot]

    def audit(self):
        scheduler = self.scheduler
        runs = {*scheduler.cache.kept, *scheduler.busy.values(), *scheduler._queued}
        for trainer in scheduler.trainers.values():
            claims = [*trainer.waiting, *trainer.held.values()]
            runs.update(claim.run for claim in claims)
            assert trainer.account.busy == sum(claim.run.slot.size for claim in claims if not claim.lent)
            assert trainer.account.lent == sum(claim.run.slot.size for claim in claims if claim.lent)
        slots = [*scheduler.ring.free, *(run.slot for run in runs if isinstance(run, PlannedRun))]
        assert len(set(slots)) == len(slots) and scheduler.ring.bytes == sum(slot.size for slot in slots)
        assert scheduler.budget.extra == sum(each.account.extra() for each in scheduler.trainers.values())
        assert scheduler.budget.reserved + scheduler.budget.extra <= self.memory
        unclaimed = sum(run.slot.size for run in runs if not run.claims and not run.made)
        assert scheduler.ring.bytes - unclaimed <= self.memory

    def random_event(self):
        choose, chance = self.random.choice, self.random.random()
        reader = choose([*self.readers.values()] or [None])
        if reader is None or chance < 0.02:
            world = choose([1, 1, 1, 2])
            recipe = {"seed": choose([0, 0, 0, 1]), "world": world, "tail": choose(["drop", "pad"])}
            try:
                self.join(choose([7, 32, 32, 64]), choose("aaab"), choose([False, False, True]), **recipe)
            except MemoryBudgetError:
                assert self.readers
        elif chance < 0.03:
            self.leave(reader)
        elif chance < 0.06:
            self.seek(reader, choose([0, 0, 1, 2]), choose([0, 0, 32, 45]))
        elif chance < 0.10:
            self.kill(choose([*self.jobs] or [*self.scheduler.lanes]))
        elif chance < 0.15:
            self.let_go(reader, retire=chance < 0.11)
        elif chance < 0.55 and self.jobs:
            self.complete(choose([*self.jobs]), early=chance < 0.25, failed=chance < 0.17)
        else:
            self.read(reader, keep=chance > 0.9)

    def work(self):
        for worker in list(self.jobs):
            self.complete(worker)


@pytest.mark.parametrize("seed", range(48))
def test_invariants_hold_and_any_trainer_can_go_on_alone(seed):
    memory = [2**19, 2**21, 2**23, 2**30][seed % 4]
    world = World(
        seed, memory, ["rows", "rows", "objects"][seed % 3], seconds_per_unit=[1e-6, 4e-4][seed // 24]
    )
    for _ in range(1000):
        world.random_event()
    for reader in list(
        world.readers.values()
    ):  # Every other trainer has stopped, and this one keeps all it can.
        goal = reader.units_read + 600
        while reader.units_read < goal:
            assert reader.inbox or world.jobs, "Deadlock."
            world.read(reader, keep=True)
            world.work()
    for reader in list(world.readers.values()):
        world.leave(reader)
    world.work()
    assert (world.scheduler.ring.bytes, world.scheduler.budget.reserved, world.scheduler.budget.extra) == (
        0,
        0,
        0,
    )


def test_trainers_that_start_apart_converge_although_the_gap_does_not_fit_the_budget():
    world = World(0, 2**26, length=10**6, row_bytes=150_000, seconds_per_unit=2e-3)

    def train(readers, rounds):
        made = world.units_made
        for _ in range(rounds):
            world.complete(next(iter(world.jobs)))
            for reader in readers:
                while reader.inbox:
                    world.read(reader)
        return world.units_made - made

    early = world.join(16)
    assert train([early], 200) * 150_000 > 5 * 2**26
    late = world.join(16)
    train([early, late], 600)
    before = early.units_read, late.units_read
    made = train([early, late], 100)
    assert (early.units_read - before[0], late.units_read - before[1]) == (made, made)


def test_streams_take_turns_by_worker_time():
    world = World(0, 2**30, length=10**6, seconds_per_unit=1e-3)
    readers = [world.join(size, seed=size) for size in (1, 25, 50, 100)]
    for _ in range(800):
        world.complete(next(iter(world.jobs)))
        for reader in readers:
            while reader.inbox:
                world.read(reader)
    shares = [reader.units_read for reader in readers]
    assert max(shares) < 1.5 * min(shares), shares
