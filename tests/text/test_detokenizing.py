import random

import pytest

from deployments.protocol import Request
from tests.text.models import GRANITE, SMOL, T5, chat, codec_of, ids_of, pieces_of, read, tokenizer_of

ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
TEXT = Request("Go on:")


@pytest.mark.parametrize("name", [SMOL, GRANITE, "sentencepiece", "bytes"])
@pytest.mark.parametrize("text", ["A 世ab", "👨‍👩‍👧 🇱🇰", "ශ්\u200dරී ලංකාව", "a \ufffd that is meant", "x\n\t  y  "])
def test_characters_split_over_tokens_arrive_whole(name, text):
    assert read(name, chat(), text).text == text


@pytest.mark.parametrize("name", [SMOL, GRANITE, T5, "tidy"])
def test_any_tokens_read_as_plain_decode_reads_them(name):
    tokenizer = tokenizer_of(name)
    generator = random.Random(0)
    awkward = [*range(300), *ids_of(name, "do n't , it 's ' a ' . I 'm ? !") * 20, *tokenizer.added_tokens_decoder]
    for _ in range(300):
        token_ids = generator.choices(awkward, k=12) + generator.choices(range(len(tokenizer)), k=4)
        generator.shuffle(token_ids)
        assert read(name, chat(), token_ids).text == tokenizer.decode(token_ids, skip_special_tokens=True)


def test_a_character_that_the_limit_splits_is_left_out():
    token_ids = ids_of(SMOL, "ලංකාව")
    for count in range(len(token_ids)):
        assert "ලංකාව".startswith(read(SMOL, TEXT, token_ids[:count], cut_off=True).text)


def test_the_first_space_of_a_continuation_is_kept():
    indented = tokenizer_of("sentencepiece").convert_tokens_to_ids(["▁▁", "▁", "▁re"])
    assert read("sentencepiece", Request("def f():\n"), indented).text == "    re"
    assert read("sentencepiece", Request("a" + "</s>" * 5), indented[2:]).text == " re"
    assert read("sentencepiece", Request(""), indented[2:]).text == "re"


def test_an_encoder_decoder_starts_a_new_text():
    assert read(T5, Request("Translate: yes"), "Ja bitte").text == "Ja bitte"


def test_a_character_begun_by_the_prompt_is_finished():
    token_ids = ids_of("sentencepiece", "a世")
    assert read("sentencepiece", Request(token_ids[:-1]), token_ids[-1:]).text == "世"


def test_no_part_of_a_stop_string_is_sent():
    reply = read(SMOL, TEXT, ids_of(SMOL, *ALPHABET), stop=("DEFGHIJ", "XY"))
    assert (reply.text, reply.stopped) == ("ABC", True)


def test_what_was_held_back_is_sent_once_it_cannot_be_a_stop():
    pieces = pieces_of(SMOL, TEXT, ids_of(SMOL, *"CDEFxDE"), stop=("DEFG",), cut_off=True)
    assert [piece.text for piece in pieces] == ["C", "", "", "", "DEFx", "", "", "DE"]


@pytest.mark.parametrize(
    ("text", "stop", "kept"), [("aaab!", "aab", "a"), ("x世界y", "界", "x世"), ("hello", "ell", "h")]
)
def test_a_stop_is_found_wherever_it_starts(text, stop, kept):
    assert read(SMOL, TEXT, text, stop=(stop,)).text == kept


def test_a_special_token_can_be_a_stop():
    reply = read(SMOL, TEXT, "one<|im_start|>two", stop=("<|im_start|>", "ex"))
    assert (reply.text, reply.stopped) == ("one", True)


def test_tokens_keep_their_own_bytes():
    codec = codec_of(SMOL)
    assert b"".join(codec.token(token_id).raw for token_id in ids_of(SMOL, " ලං")) == " ලං".encode()
    assert (codec.token(2).text, codec.token(2).special) == ("<|im_end|>", True)
    assert codec_of(T5).token(ids_of(T5, "yes")[0]).text == " yes"


def test_rows_beyond_the_tokenizer_have_no_text():
    assert codec_of(T5).vocab_size == 32100
    assert codec_of(T5).token(32127).raw == b""
    assert read(T5, TEXT, [32127, *ids_of(T5, "yes")]).text == "yes"
