"""The scheduler and its pages, with a dictionary in place of the pool and no model."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.engine.kv_cache.allocator import PageAllocator
from deployments.engine.scheduler import Scheduler
from deployments.engine.sequence import PlacedMedia, Sequence
from deployments.protocol import Media

SIZE = 4


class Simulation:
    """A slot holds all the tokens up to its own, so reading a page of another history shows at once."""

    def __init__(self, pages=12, max_batch=4, step_tokens=8, snapshots=None, keep=None):
        self.pages = PageAllocator(range(pages), SIZE, keep)
        self.scheduler = Scheduler(self.pages, max_batch=max_batch, step_tokens=step_tokens, snapshots=snapshots)
        self.stateful = snapshots is not None
        self.slots, self.wanted = {}, {}

    def add(self, tokens, new=1, **fields):
        sequence = Sequence(tokens=list(tokens), **fields)
        self.wanted[sequence] = new
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.scheduler.remove(sequence)
        self.wanted.pop(sequence, None)

    def step(self):
        self.scheduler.admit()
        for sequence in self.scheduler.running:
            sequence.prepared = True
        self.check()
        chunks = self.scheduler.schedule()
        assert sum(chunk.size for chunk in chunks if chunk.size > 1) <= self.scheduler.step_tokens
        for chunk in chunks:
            self.compute(chunk)
        for sequence in [chunk.sequence for chunk in chunks if chunk.is_last]:
            sequence.tokens.append(sum(sequence.tokens) % 2)
            if sequence.generated == self.wanted[sequence]:
                self.end(sequence)
        return chunks

    def compute(self, chunk):
        sequence = chunk.sequence
        for position in range(chunk.stop):
            slot, history = (sequence.pages[position // SIZE], position % SIZE), sequence.tokens[: position + 1]
            if position < chunk.start:
                assert self.slots[slot] == history
            else:
                assert self.pages.holders[slot[0]] == 1, "a page that is written to is held twice"
                self.slots[slot] = history
        if self.stateful:
            assert (sequence.state or []) == sequence.tokens[: chunk.start]
            sequence.state = sequence.tokens[: chunk.stop]
        self.scheduler.complete(chunk)

    def check(self):
        running = self.scheduler.running
        assert self.pages.holders == Counter(page for each in running for page in each.pages + each.source_pages)
        assert len(self.pages.holders) + self.pages.available == self.pages.total
        assert all(self.pages.holders[page] == 1 for each in running for page in each.source_pages)
        assert len(running) <= self.scheduler.max_batch

    def finish(self):
        for _ in range(5000):
            if self.wanted:
                self.step()
        assert not self.wanted, "a request never ended"
        assert sorted(self.pages.allocate(self.pages.total)) == list(range(self.pages.total))
        self.pages.release(list(range(self.pages.total)))

    def run(self):
        while self.wanted:
            self.step()


arrivals = st.fixed_dictionaries(
    {
        "shared": st.integers(0, 20),
        "self_attention": st.lists(st.integers(0, 1), min_size=1, max_size=8),
        "new": st.integers(1, 12),
        "scored": st.booleans(),
        "source": st.sampled_from([[], [], [7] * 6]),
    }
)


@settings(max_examples=300)
@given(
    st.lists(st.one_of(arrivals, st.just("step"), st.integers(0, 9)), min_size=8, max_size=60),
    st.integers(12, 30),
    st.integers(1, 6),
    st.integers(1, 20),
    st.sampled_from([None, 1, 8]),
    st.sampled_from([None, 3]),
)
def test_no_page_leaks_or_is_held_twice_and_every_request_ends(events, pages, batch, tokens, snapshots, keep):
    simulation = Simulation(pages, batch, tokens, snapshots, keep)
    for event in events:
        if event == "step":
            for _ in range(3):
                simulation.step()
        elif isinstance(event, dict):
            tokens = [5] * event["shared"] + event["self_attention"]
            simulation.add(tokens, event["new"], scored=event["scored"], source=event["source"])
        elif live := list(simulation.wanted):
            simulation.end(live[event % len(live)])
        simulation.check()
    simulation.finish()


def test_prompts_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation(pages=40)
    sequences = [simulation.add([*range(20), 100 + own]) for own in range(3)]
    simulation.run()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 20, 20]


def test_the_prefix_unused_for_longest_is_evicted_first():
    simulation = Simulation(pages=7)
    for first in (1, 2, 1, 3, 4):
        simulation.add([first] * 9)
        simulation.run()
    kept, evicted = simulation.add([4] * 9), simulation.add([2] * 9)
    simulation.run()
    assert (kept.cached_tokens, evicted.cached_tokens) == (8, 0)


def test_old_prefixes_do_not_spread_over_the_whole_pool():
    simulation = Simulation(pages=100, keep=4)
    for first in range(30):
        simulation.add([first] * 9)
        simulation.run()
    assert max(page for page, _ in simulation.slots) < 4 + 3


def test_another_image_under_the_same_placeholders_is_another_prefix():
    simulation, cached = Simulation(pages=40), []
    for digest in (b"a", b"b", b"a"):
        sequence = simulation.add([9] * 13, media=[PlacedMedia(Media("image", digest, "", {}), [5, 6, 7, 8])])
        simulation.run()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 4, 12]


def test_a_stream_keeps_flowing_while_a_long_prompt_is_read():
    simulation = Simulation(pages=60)
    stream = simulation.add([1], new=50)
    simulation.step()
    long = simulation.add(range(100))
    while long in simulation.wanted:
        assert simulation.step()[0].sequence is stream
    assert stream.generated > 100 // 8
