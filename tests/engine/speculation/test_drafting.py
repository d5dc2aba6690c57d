"""What the n-grams guess, and when a draft is worth its rows. No model runs."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.engine.sampling.params import SamplingParams
from deployments.engine.sequence import Sequence
from deployments.engine.speculation.ngrams import NgramDrafter
from deployments.engine.speculation.speculator import LONGEST_DRAFT, Speculator, StepCosts

PASSAGE = list(range(100, 400))


def decoding(tokens, **fields):
    params = SamplingParams(max_new_tokens=1000)
    return Sequence(tokens=list(tokens), params=params, num_scheduled=len(tokens) - 1, **fields)


def guess(sequence, count):
    drafter = NgramDrafter()
    return drafter.guess({sequence: count})[sequence] if drafter.chances(sequence, count) else []


def drafts_while_writing(prompt, reply, sequences=1, row=0.2, **fields):
    """How many tokens are drafted in all before each token of the reply, which every sequence writes."""
    speculator = Speculator(NgramDrafter(), StepCosts(row=row, verifying=0.03), max_rows=32, **fields)
    batch, counts = [decoding(prompt) for _ in range(sequences)], []
    for token in reply:
        counts.append(sum(len(each.tokens) for each in speculator.draft([(each, 1) for each in batch], None)))
        for each in batch:
            each.tokens.append(token)
            each.num_scheduled += 1
    return counts


@given(st.lists(st.sampled_from([0, 1, 0xD800, 262_000]), min_size=1, max_size=16))
def test_the_guess_follows_the_latest_of_the_longest_matches(tokens):
    matches = [
        (length, end)
        for end in range(1, len(tokens))
        for length in range(1, end + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    assert guess(decoding(tokens), 1) == ([tokens[max(matches)[1]]] if matches else [])


def test_a_repetition_is_continued_beyond_the_end_of_the_text():
    assert guess(decoding([9, 1, 2, 1, 2]), 5) == [1, 2, 1, 2, 1]


def test_an_encoders_source_is_copied_up_to_its_end():
    assert guess(decoding([0, 6], source=[5, 6, 7, 8]), 5) == [7, 8]


def test_the_cheaper_a_row_the_longer_a_copys_drafts():
    cheap, usual, dear = (drafts_while_writing(PASSAGE, PASSAGE[:60], row=row)[-1] for row in (0.01, 0.2, 0.5))
    assert LONGEST_DRAFT == cheap > usual > dear > 1


@pytest.mark.parametrize(("sequences", "rows"), [(28, 4), (32, 0)])
def test_drafts_take_only_the_free_places_in_the_batch(sequences, rows):
    assert max(drafts_while_writing(PASSAGE, PASSAGE[:60], sequences, row=0.01)) == rows


def test_a_busy_batch_drafts_only_what_is_nearly_certain():
    short_quotes = [token for at in range(40) for token in PASSAGE[5 * at :][: 1 + at % 2]]  # half go on for a token
    assert sum(drafts_while_writing(PASSAGE, short_quotes)) > 0
    assert sum(drafts_while_writing(PASSAGE, short_quotes, sequences=16)) == 0


def test_drafting_stops_while_guesses_are_wrong_and_resumes_when_they_are_right():
    shuffled = random.Random(0).sample(PASSAGE, 100)
    counts = drafts_while_writing(PASSAGE, shuffled + PASSAGE[:30])
    assert not any(counts[10:100])
    assert all(counts[110:])


def test_a_recurrent_model_drafts_for_as_many_sequences_as_it_has_backups():
    assert (
        max(drafts_while_writing(PASSAGE, PASSAGE[:80], sequences=3, row=0.01, backup_slots=range(1))) == LONGEST_DRAFT
    )
