import pytest

from deployments.protocol import Chat
from deployments.serving.affinity import Affinity, is_overloaded, prefix_hashes

LONG = "All work and no play. " * 40
EVERYONE = {"a", "b"}


def chat(system, *turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return Chat([{"role": "system", "content": system}, *messages])


def picture(question):
    return chat("", [{"type": "image"}, {"type": "text", "text": question}])


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (LONG + "one", LONG + "two", True),
        ("Hello, one", "Hello, two", False),
        ("x" + LONG, "y" + LONG, False),
        ([*range(200), 1], [*range(200), 2], True),
        (chat("Be brief.", "Hi"), chat("Be brief.", "Hi", "Hello", "More"), True),
        (chat("Be brief.", "Hi"), chat("Be brief.", "Ho"), False),
        (chat(LONG, "Hi"), chat(LONG, "Ho"), True),
    ],
)
def test_what_counts_as_a_shared_prefix(first, second, shared):
    affinity = Affinity()
    affinity.remember(prefix_hashes(first), "a")
    assert affinity.holders(prefix_hashes(second), EVERYONE) == ({"a"} if shared else set())


def test_the_same_image_is_a_prefix_and_another_is_not():
    affinity = Affinity()
    affinity.remember(prefix_hashes(picture("What?"), [b"cat"]), "a")
    assert affinity.holders(prefix_hashes(picture("Where?"), [b"cat"]), EVERYONE) == {"a"}
    assert affinity.holders(prefix_hashes(picture("What?"), [b"dog"]), EVERYONE) == set()


def test_the_longest_prefix_among_live_replicas_wins():
    affinity = Affinity()
    affinity.remember(prefix_hashes(chat(LONG, "Hi")), "a")
    affinity.remember(prefix_hashes(chat(LONG, "Ho")), "b")
    next_turn = prefix_hashes(chat(LONG, "Hi", "Hello", "More"))
    assert affinity.holders(next_turn, EVERYONE) == {"a"}
    assert affinity.holders(next_turn, {"b"}) == {"b"}


@pytest.mark.parametrize(
    ("load", "least", "overloaded"), [(8, 0, False), (9, 0, True), (31, 30, False), (32, 30, True), (40, 40, False)]
)
def test_a_prefix_is_not_worth_a_queue(load, least, overloaded):
    assert is_overloaded(load, least, max_batch=32) == overloaded
