"""The markers around a model's thinking and its answer, learned from its chat template."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import takewhile

from deployments.text.probe import ANSWER, THOUGHT, Probe

TAG = re.compile(r"<[^<>\n]+>|\[[^\[\]\n]+\]")
ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)  # two texts are compared by these, so that no tag is cut in two


class Thinking(Enum):
    """Where a reply stands."""

    POSSIBLE = auto()  # the model may open a thinking block
    OPEN = auto()
    OVER = auto()  # the answer comes next, after its own marker if it has one
    ANSWERING = auto()


@dataclass(frozen=True)
class Markers:
    """A reply is: `open`, the thinking, `close`, `gap`, `answer_open`, the answer, `answer_close`."""

    open: str = "<think>"
    close: str = "</think>"
    gap: str = "\n\n"
    answer_open: str = ""
    answer_close: str = ""
    turn_start: str = ""  # what the template writes between a user's text and every reply
    thinks: bool = False  # whether the template shows thinking. If not, a <think> block is still read as such.

    @property
    def has_messages(self) -> bool:
        """Whether a reply is a series of messages, as gpt-oss's is. `close` then ends one and starts the next."""
        return bool(self.answer_open) and self.turn_start.rstrip().endswith(self.close)

    def is_named_in(self, source: str) -> bool:
        return (self.open in source or self.close in source) and self.answer_close in source

    def state_after(self, prompt: str, begun: str = "") -> Thinking:
        """`begun` is the start of the reply, if the caller prefilled it.

        Markers count only there and at the end of the prompt, since elsewhere they may be part of a user's text.
        """
        end, opening = prompt[-1024:].rstrip(), self.open.strip()
        if end.endswith(opening) or begun.rfind(opening) > begun.rfind(self.close):
            return Thinking.OPEN
        if begun or (self.answer_open and end.endswith(self.answer_open.strip())):
            return Thinking.ANSWERING
        return Thinking.OVER if end.endswith(self.close) and not self.has_messages else Thinking.POSSIBLE


PLAIN = Markers()
# Some templates never write a turn's thinking, but name its markers: in an instruction, or to remove it from history.
NAMED_MARKERS = (
    Markers(answer_open="<response>", answer_close="</response>", gap=""),
    PLAIN,
    Markers("<|channel>thought\n", "<channel|>", gap=""),
    Markers("[THINK]", "[/THINK]", gap=""),
    Markers("<|START_THINKING|>", "<|END_THINKING|>", gap=""),
    Markers("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", gap="\n", answer_close="[END FINAL RESPONSE]"),
)


def learn_markers(probe: Probe, source: str) -> Markers:
    prompts = [probe.prompt(enable_thinking=on, thinking=on) for on in (True, False)] + [probe.prompt()]
    before_answer, answered, after_answer = probe.reply().partition(ANSWER)
    reply = probe.reply(reasoning_content=THOUGHT, reasoning=THOUGHT)
    before_thought, thought, between = reply.partition(ANSWER)[0].partition(THOUGHT)
    if not thought:
        before_thought = ""
    elif not answered:  # the template insists on thinking
        before_answer, _, after_answer = probe.reply(reasoning_content="").partition(ANSWER)
    # GLM turns thinking off by adding a word to the question, so that prompt has nothing in common with the others.
    comparable = [text for text in (*prompts, before_thought) if common_start([text, before_answer])]
    start = common_start([*comparable, before_answer])

    # The thinking's opening marker is what the turn, or else the prompt, has beyond the start of every turn. Where
    # the template opens a block in every turn, it is the last tag of that start.
    beyond = (text[len(start) :] for text in (before_thought, prompts[0]))
    opening = next((text for text in beyond if text.strip() not in ("", between.strip())), "")
    if not opening and between.strip() in before_answer:
        opening = "".join(TAG.findall(start)[-1:])
    if thought and opening and between.strip():
        markers = Markers(opening, between.strip(), between[len(between.rstrip()) :], thinks=True)
    else:
        named = (each for each in NAMED_MARKERS if each.is_named_in(source))
        markers = next((replace(each, thinks=True) for each in named), PLAIN)

    answer_open = before_answer[len(start) :]
    # It is the answer's own marker only if the model is left to write it, and it is no empty thinking block.
    left_to_model = start in prompts or markers.close.endswith(answer_open)
    if answer_open.strip() and left_to_model and markers.close not in answer_open:
        close = markers.close.removesuffix(answer_open.strip()).rstrip()
        markers = replace(
            markers, answer_open=answer_open, close=close, gap=markers.gap if close == markers.close else ""
        )
    answer_close = markers.answer_close or (after_answer.strip() if TAG.match(after_answer.lstrip()) else "")
    return replace(markers, answer_close=answer_close, turn_start=start)


def common_start(texts: list[str]) -> str:
    columns = zip(*map(ATOM.findall, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
