import pytest

from deployments.protocol import Request
from tests.text.models import USER, chat, read, tool

pytestmark = pytest.mark.parametrize("name", ["json", "json special"])


@pytest.mark.parametrize(
    ("thinking", "reply", "reasoning", "text"),
    [
        (True, "Hm.\n\nSo.\n</think>\n\n  Four.", "Hm.\n\nSo.", "  Four."),
        (True, "Still </th", "Still </th", ""),
        (None, "<think>\nHm.\n</think>\n\nFour.", "Hm.", "Four."),
        (None, "<think>\n\n</think>\n\nFour.", "", "Four."),
        (None, "\nWrite <think> and </think>.", "", "\nWrite <think> and </think>."),
        (None, "<thin", "", "<thin"),
        (False, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_the_prompt_gives_the_starting_state(name, thinking, reply, reasoning, text):
    piece = read(name, chat(thinking=thinking), reply)
    assert (piece.reasoning, piece.text) == (reasoning, text)


def test_a_marker_in_a_users_words_opens_nothing(name):
    assert read(name, chat(USER | {"content": "What is <think>"}), "A tag.").text == "A tag."


def test_stops_apply_to_the_answer(name):
    piece = read(name, chat(thinking=True), "END\n\nor not</think>\n\nFour END five", stop=("END", "\n\n"))
    assert (piece.reasoning, piece.text, piece.stopped) == ("END\n\nor not", "Four ", True)


def test_a_call_that_is_only_thought_of_is_not_made(name):
    thought = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    piece = read(name, chat(thinking=True, tools=[tool("f", {})]), thought + "</think>No.")
    assert (piece.reasoning, piece.text, piece.calls) == (thought, "No.", ())


def test_an_unstructured_chat_leaves_everything_in_the_text(name):
    reply = 'Hm.\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    piece = read(name, chat(thinking=True, tools=[tool("f", {})], structured=False), reply)
    assert (piece.reasoning, piece.text, piece.calls) == ("", reply, ())


def test_a_completion_has_no_thinking(name):
    assert read(name, Request("<think>"), "Hm.").text == "Hm."


CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("reply", "reasoning", "calls"),
    [
        (f"Hm.\n{CALL}", "Hm.", 1),
        (f"Hm.\n{CALL}\n{CALL}\n</think>\n\n", "Hm.", 2),
        (f"Hm.\n{CALL}\n</think>\n\n{CALL}", f"Hm.\n{CALL}", 1),
        (f"{CALL} or not.</think>", f"{CALL} or not.", 0),
        (f"Hm. {CALL.replace('f', 'g')}", f"Hm. {CALL.replace('f', 'g')}", 0),
    ],
)
def test_a_call_that_ends_the_thinking_is_made_if_nothing_follows(name, reply, reasoning, calls):
    piece = read(name, chat(thinking=True, tools=[tool("f", {})]), reply)
    assert (piece.reasoning, piece.text, len(piece.calls)) == (reasoning, "", calls)


def test_a_call_in_thinking_that_was_cut_off_is_not_made(name):
    piece = read(name, chat(thinking=True, tools=[tool("f", {})]), f"Hm. {CALL}", cut_off=True)
    assert (piece.reasoning, piece.calls) == (f"Hm. {CALL}", ())
