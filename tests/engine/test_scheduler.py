"""The scheduler and its pages, with dictionaries in place of the cache and no model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.engine.batch import PlacedMedia
from deployments.engine.sequence import SequenceStatus
from deployments.protocol import Media
from tests.support.simulation import POISON, Simulation, UnreliableDrafter

arrivals = st.fixed_dictionaries(
    {
        "shared": st.integers(0, 20),
        "own": st.lists(st.sampled_from([0, 1] * 10 + [POISON]), min_size=1, max_size=8),
        "new": st.integers(1, 12),
        "scored": st.booleans(),
        "source": st.sampled_from([[], [], [7] * 6]),
        "group": st.integers(0, 3),
    }
)


@pytest.mark.parametrize("overlap", [False, True])
@settings(max_examples=300)
@given(
    st.lists(st.one_of(arrivals, st.just("step"), st.integers(0, 9)), min_size=8, max_size=60),
    st.integers(12, 30),
    st.integers(1, 6),
    st.integers(1, 20),
    st.sampled_from([None, 1, 8]),
    st.sampled_from([None, 3]),
    st.lists(st.sampled_from(["right"] * 8 + ["wrong"] * 3 + ["poison"]), max_size=9),
)
def test_no_page_leaks_or_is_held_twice_and_every_request_ends(
    overlap, events, pages, batch, tokens, snapshots, keep, drafts
):
    drafter = UnreliableDrafter(drafts) if drafts else None
    simulation = Simulation(pages, batch, tokens, snapshots, keep, overlap, room=16, drafter=drafter)
    for event in events:
        if event == "step":
            for _ in range(3):
                simulation.step()
        elif isinstance(event, dict):
            fields = {name: event[name] for name in ("new", "scored", "source", "group")}
            simulation.add([5] * event["shared"] + event["own"], **fields)
        elif live := list(simulation.unfinished):
            simulation.abort(live[event % len(live)])
        simulation.check()
    simulation.finish()
    assert all(POISON in sequence.tokens for sequence in simulation.errors)
    assert not (drafter and drafter.known)


@pytest.mark.parametrize("snapshots", [None, 2], ids=["attention", "recurrent"])
def test_after_a_failed_step_only_the_sequence_at_fault_fails(snapshots):
    simulation = Simulation(pages=40, snapshots=snapshots)
    decoding = simulation.add([1, 2], new=9)
    simulation.step()
    poisoned, prefilling = simulation.add([3, POISON]), simulation.add([4] * 5, new=2)
    simulation.finish()
    assert list(simulation.errors) == [poisoned]
    assert (decoding.num_generated, prefilling.num_generated) == (9, 2)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("snapshots", [None, 2], ids=["attention", "recurrent"])
def test_a_chunk_that_runs_out_of_memory_is_tried_again_in_halves(snapshots, overlap):
    simulation = Simulation(pages=120, step_tokens=256, snapshots=snapshots, overlap=overlap, room=40)
    stream = simulation.add([1], new=30)
    simulation.step()
    long = simulation.add([2] * 300, new=3)
    simulation.finish()
    assert (simulation.errors, stream.num_generated, long.num_generated) == ({}, 30, 3)
    assert long.longest_chunk == 32


def test_a_prompt_fails_if_even_its_shortest_chunk_runs_out_of_memory():
    simulation = Simulation(pages=120, step_tokens=256, room=10)
    stream, long = simulation.add([1], new=30), simulation.add([2] * 300)
    simulation.finish()
    assert (list(simulation.errors), stream.num_generated) == ([long], 30)


def test_with_overlap_every_step_decodes_and_none_is_wasted_at_the_limit():
    simulation = Simulation(overlap=True)
    stream = simulation.add([1, 2], new=5)
    assert [simulation.step() for _ in range(6)] == [[stream]] * 5 + [[]]
    assert stream.num_generated == 5


def test_a_sequence_that_survived_a_failed_step_is_not_isolated_again():
    simulation = Simulation(pages=40)
    stream, survivor = simulation.add([1], new=25), simulation.add([2] * 9, new=20, source=[7])
    for _ in range(3):
        simulation.step()
    simulation.add([POISON])
    simulation.step()
    assert survivor.isolated_until
    while not simulation.errors:
        simulation.step()
    assert (stream.isolated_until, survivor.isolated_until) == (0, 0)


@pytest.mark.parametrize("snapshots", [None, 2], ids=["attention", "recurrent"])
@pytest.mark.parametrize("own", [1, 30])
def test_prompts_that_arrive_together_compute_their_prefix_once(snapshots, own):
    simulation = Simulation(pages=60, snapshots=snapshots)
    sequences = [simulation.add([*range(20), *[100 + index] * own]) for index in range(3)]
    simulation.run()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 20, 20]


def test_text_does_not_wait_for_the_encoder_of_a_request_with_the_same_prefix():
    simulation = Simulation(pages=40)
    simulation.add([9] * 13, media=[PlacedMedia(Media("video", b"a", "", {}), [10, 11])])
    text = simulation.add([9] * 9)
    assert simulation.step() == [text]


def test_the_prefix_unused_for_longest_is_evicted_first():
    simulation = Simulation(pages=7)
    for first in (1, 2, 1, 3, 4):
        simulation.add([first] * 9)
        simulation.run()
    kept, evicted = simulation.add([4] * 9), simulation.add([2] * 9)
    simulation.run()
    assert (kept.cached_tokens, evicted.cached_tokens) == (8, 0)


def test_old_prefixes_do_not_spread_over_the_whole_cache():
    simulation = Simulation(pages=100, keep=4)
    for first in range(30):
        simulation.add([first] * 9)
        simulation.run()
    assert max(page for page, _ in simulation.runner.rows) < 4 + 3


def test_another_image_under_the_same_placeholders_is_another_prefix():
    simulation, cached = Simulation(pages=40), []
    for digest in (b"a", b"b", b"a"):
        sequence = simulation.add([9] * 13, media=[PlacedMedia(Media("image", digest, "", {}), [5, 6, 7, 8])])
        simulation.run()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 4, 12]


def test_the_same_tokens_under_another_adapter_are_another_prefix():
    simulation, cached = Simulation(pages=40), []
    for adapter in (0, 1, 0, 1):
        sequence = simulation.add([9] * 13, adapter=adapter)
        simulation.run()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 0, 12, 12]


def test_a_stream_keeps_flowing_while_a_long_prompt_is_read():
    simulation = Simulation(pages=60)
    stream = simulation.add([1], new=50)
    simulation.step()
    long = simulation.add(range(100))
    while long.id in simulation.unfinished:
        assert simulation.step()[0] is stream
    assert stream.num_generated > 100 // 8


@pytest.mark.parametrize(("pages", "max_batch"), [(1000, 8), (30, 32)], ids=["short of slots", "short of pages"])
def test_a_request_with_many_choices_does_not_keep_another_out(pages, max_batch):
    simulation = Simulation(pages, max_batch)
    choices = [simulation.add([1, 2, 3], new=100, group="many") for _ in range(32)]
    for _ in range(20):
        simulation.step()
    short = simulation.add([4] * 20, new=2)
    for _ in range(5):
        simulation.step()
    assert short.num_generated == 2
    assert all(each.status is not SequenceStatus.FINISHED for each in choices)
    simulation.finish()


def test_with_one_slot_requests_take_turns_between_their_choices():
    simulation = Simulation(pages=40, max_batch=1)
    choices = [simulation.add([1], new=5, group=group) for group in "aaabbb"]
    simulation.step()
    short = simulation.add([2])
    while not short.num_generated:
        simulation.step()
    assert [each.num_generated for each in choices] == [5, 0, 0, 5, 0, 0]
