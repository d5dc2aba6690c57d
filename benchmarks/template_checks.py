"""What must hold for any chat template. No model runs: a reply is what the template itself writes for a turn."""

import json
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import jsonschema
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks.template_conversations import ARGUMENTS, CONVERSATIONS, ORDINARY, TOOLS, call, says
from deployments.protocol import Chat, Grammar, Request
from deployments.protocol.errors import InvalidRequest
from deployments.text.codec import TextCodec
from deployments.text.markers import TAG, Thinking, common_start

QUESTION, THOUGHT, ANSWER = "What now?", "Let me see.", "It is five."
# A template does not say which tokens end a generation. These are the ones that other text may follow in a rendering.
END_OF_TURN = re.compile(r"</s>|\[e~\[|<\|eot_id\|>|<\|END_OF_TURN_TOKEN\|>|<｜end▁of▁sentence｜>")
Reply = tuple[str, str, list[tuple[str, Any]]]  # the thinking, the text and the calls


class Subject:
    """A template on a tokenizer of bytes.

    Real tokenizers differ in which of a template's tags are special tokens. With `special`, all of a reply's are.
    Without it, only those that end a turn.
    """

    def __init__(self, template: str, special: bool) -> None:
        self.template = template
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        self.tokenizer = TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
        self.tokenizer.chat_template = template
        answered, called = self.turn(reasoning_content=THOUGHT, content=ANSWER), self.turn_with_calls()
        tags = TAG.findall(answered.partition(ANSWER)[2]) + re.findall(r"<\|(?:eom_id|tool_response)\|?>", called)
        if special:
            tags += [tag for tag in TAG.findall(answered + called) if re.fullmatch(r"[^\s=,]{4,}", tag)]
        self.tokenizer.add_tokens(sorted(set(tags)), special_tokens=True)
        self.eos_ids = frozenset({self.tokenizer.eos_token_id})
        self.codec = TextCodec(self.tokenizer, None, eos_ids=self.eos_ids, encoder_decoder=False, tool_format="auto")

    def turn(self, **fields: Any) -> str:
        """An assistant's turn as the template writes it, from the question on; empty if it refuses."""
        messages = [says("user", QUESTION), {"role": "assistant", **fields}]
        for tools in (TOOLS[:1], None):
            with suppress(Exception):
                (text,), _ = render_jinja_template(
                    [messages], tools, chat_template=self.template, bos_token="<s>", eos_token="</s>"
                )
                return text.partition(QUESTION)[2]
        return ""

    def turn_with_calls(self) -> str:
        for count, arguments, content in product((2, 1), (ARGUMENTS, json.dumps(ARGUMENTS)), ("", None)):
            ids = [
                f"functions.write_file:{n}" if "tool_call_begin" in self.template else f"abcdefgh{n}" for n in (0, 1)
            ]
            text = self.turn(content=content, tool_calls=[call(each, arguments) for each in ids[:count]])
            if "indented" in text and str(ARGUMENTS) not in text:
                return text
        return ""

    def prompt(self, request: Request) -> str:
        return self.tokenizer.decode(self.codec.encode(request).token_ids)

    def read(self, request: Request, token_ids: list[int]) -> Reply:
        """Token by token, as a stream is read. A plain reply is the sum of the same pieces."""
        reader = self.codec.reader(request, self.codec.encode(request), ())
        pieces = [*map(reader.push, token_ids), reader.finish(cut_off=False)]
        calls = [(each.name, json.loads(each.arguments)) for piece in pieces for each in piece.calls]
        return "".join(piece.reasoning for piece in pieces), "".join(piece.text for piece in pieces), calls

    def read_turn(self, turn: str, **options: Any) -> Reply:
        """Reads the part of the turn that the model would write, after the prompt that has most in common with it."""
        switches = ({"enable_thinking": True, "reasoning_effort": "high"}, {"enable_thinking": False}, {})
        requests = [chat([says("user", QUESTION)], template_arguments=each, **options) for each in switches]
        prompts = [self.prompt(request).partition(QUESTION)[2] for request in requests]
        starts = [common_start([prompt, turn]) for prompt in prompts]
        best = max(range(3), key=lambda each: (starts[each] == prompts[each], len(starts[each])))
        reply, close = turn.removeprefix(starts[best]), self.codec.markers.close
        if starts[best] != prompts[best] and (tags := TAG.findall(prompts[best])):
            reply = reply.removeprefix(tags[-1])  # the prompt has an extra turn before the assistant's
        if self.codec.encode(requests[best]).thinking is Thinking.OPEN and close not in reply:
            reply = THOUGHT + close + reply  # the prompt makes the model think, which the template never shows
        reply = END_OF_TURN.split(reply)[0]
        return self.read(requests[best], self.tokenizer.encode(reply, add_special_tokens=False))

    def ramble(self, request: Request, seed: int) -> Reply | None:
        """The reply of a model that picks allowed tokens at random, but thinks briefly. None if it does not end."""
        generator, prompt = random.Random(seed), self.codec.encode(request)
        constraint = self.codec.constraint(request, prompt, self.eos_ids)
        assert constraint
        markers = self.codec.markers
        begun = {Thinking.OPEN: THOUGHT + markers.close}.get(prompt.thinking, "")
        if prompt.thinking is Thinking.POSSIBLE and markers.thinks:
            begun = markers.open + THOUGHT + markers.close
        token_ids = self.tokenizer.encode(begun, add_special_tokens=False)
        for token_id in token_ids:
            constraint.accept(token_id)
        for _ in range(20_000):
            allowed = constraint.allowed()
            if allowed[self.tokenizer.eos_token_id]:
                return self.read(request, token_ids)
            token_ids.append(int(generator.choice(np.flatnonzero(allowed))))
            constraint.accept(token_ids[-1])
        return None


def chat(messages: list[dict[str, Any]], grammar: Grammar | None = None, **options: Any) -> Request:
    return Request(Chat(messages, **options), grammar=grammar)


def check_conversations(subject: Subject) -> Iterator[str]:
    """Each is taken, and loses no word. An ordinary one gives the prompt that transformers gives."""
    for name, messages in CONVERSATIONS.items():
        words = set(re.findall(r"word\d+", json.dumps(messages)))
        for tools in ([], TOOLS) if subject.codec.calls_tools else ([],):
            try:
                prompt = subject.prompt(chat(messages, tools=tools))
            except InvalidRequest as error:
                yield f"{name}: {error}"
                continue
            wanted = words | {tool["function"]["name"] for tool in tools}
            if lost := sorted(word for word in wanted if word not in prompt):
                yield f"{name}: the prompt lacks {lost}"
            if name in ORDINARY and not tools:
                with suppress(Exception):
                    own = subject.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
                    if all(word in own for word in words) and own != prompt:
                        yield f"{name}: the prompt is not that of transformers"


def check_thinking(subject: Subject) -> Iterator[str]:
    for fields in ({"content": ANSWER}, {"content": ANSWER, "reasoning_content": THOUGHT}):
        if ANSWER in (turn := subject.turn(**fields)):
            reasoning, text, _ = subject.read_turn(turn)
            if text.strip() != ANSWER or reasoning.strip() not in ([THOUGHT] if THOUGHT in turn else ["", THOUGHT]):
                yield f"{turn!r} is read as the thinking {reasoning!r} and the text {text!r}"


def check_calls(subject: Subject) -> Iterator[str]:
    if not subject.codec.calls_tools:
        with suppress(InvalidRequest):
            subject.prompt(chat([says("user", QUESTION)], tools=TOOLS))
            yield "tools are taken, although no format is known"
    elif turn := subject.turn_with_calls():
        _, text, calls = subject.read_turn(turn, tools=TOOLS)
        if text.strip() or calls != [("write_file", ARGUMENTS)] * turn.count("indented"):
            yield f"{turn!r} is read as the text {text!r} and the calls {calls}"


def check_grammars(subject: Subject) -> Iterator[str]:
    """Whatever the model picks, a forced call and a forced answer fit their schema."""
    schema = TOOLS[0]["function"]["parameters"]
    requests = [chat([says("user", QUESTION)], Grammar("json", schema))]
    if subject.codec.calls_tools:
        requests.append(chat([says("user", QUESTION)], tools=TOOLS[:1], tool_choice="required"))
    for request, seed in product(requests, range(2)):
        try:
            _, text, calls = subject.ramble(request, seed) or ("", "no end", [])
            if not request.grammar and (text or not calls):
                raise ValueError(f"a forced call is read as the text {text!r}")
            for value in [json.loads(text)] if request.grammar else [arguments for _, arguments in calls]:
                jsonschema.validate(value, schema)
        except (ValueError, InvalidRequest, jsonschema.ValidationError) as error:
            yield f"under a grammar: {str(error)[:600]}"


CHECKS = (check_conversations, check_thinking, check_calls, check_grammars)
