"""The worker's single interface to text processing: prompts, grammars and the parsing of replies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from deployments.config import ToolFormat
from deployments.protocol import Chat, Media, Request, Span, Token
from deployments.protocol.errors import InvalidRequest
from deployments.text import thinking
from deployments.text.calls import choose_format
from deployments.text.calls.splitter import CallSplitter
from deployments.text.detokenizer import Detokenizer
from deployments.text.grammar.constraint import Constraint
from deployments.text.grammar.tokenizer import GrammarTokenizer
from deployments.text.prompt import Prompt, PromptEncoder
from deployments.text.reader import Reader
from deployments.text.reply_format import Calling, ReplyFormat
from deployments.text.stops import StopFilter
from deployments.text.thinking import Thinking, ThinkingSplitter
from deployments.text.vocabulary import Vocabulary


class TextCodec:
    """Never changes once built, so any number of threads may use it. A Reader or a Constraint serves one reply."""

    def __init__(
        self,
        tokenizer: Any,
        processor: Any | None,
        *,
        eos_ids: frozenset[int],
        encoder_decoder: bool,
        tool_format: ToolFormat,
    ) -> None:
        self._encoder_decoder = encoder_decoder
        self._vocabulary = Vocabulary(tokenizer)
        self._encoder = PromptEncoder(tokenizer, processor, self._vocabulary)
        template = self._encoder.template.source
        self._form = choose_format(tool_format, template)
        self._thinks = thinking.OPEN in template or thinking.CLOSE in template
        markers = (thinking.OPEN, thinking.CLOSE)
        self._thinking_markers = self._vocabulary.spell(markers)
        self._markers = self._vocabulary.spell(markers + (self._form.markers if self._form else ()))
        self._grammar_tokenizer = GrammarTokenizer(tokenizer, self._vocabulary, self._markers, eos_ids)
        # The decoder of such a model was trained to start with a space. So a grammar requires that space, and the
        # reader removes it from the reply.
        self._first_space = encoder_decoder and self._vocabulary.drops_first_space

        self.vocab_size = self._vocabulary.size
        self.has_chat_template = bool(template)
        self.calls_tools = self._form is not None
        self.thinks = self._thinks

    def encode(self, request: Request, media: Sequence[Media] = (), context: int | None = None) -> Prompt:
        """`context` is used only to avoid tokenizing all of a huge text. The caller must check that the prompt fits."""
        prompt = self._encoder.encode(request, media, context)
        self._reply_format(request, prompt)  # before the model runs, refuses tools if we could not parse their calls
        return prompt

    def constraint(self, request: Request, prompt: Prompt, eos_ids: frozenset[int]) -> Constraint | None:
        reply = self._reply_format(request, prompt)
        if not reply.constrained:
            return None
        param = "tools" if reply.answer is None else request.conventions.grammar_param
        try:
            grammar = reply.grammar(self._first_space)
        except (AttributeError, TypeError, ValueError) as error:
            raise InvalidRequest(f"the schema is malformed: {error}", param) from error
        return Constraint.compile(grammar, self._grammar_tokenizer, eos_ids, param)

    def reader(self, request: Request, prompt: Prompt, stop: tuple[str, ...]) -> Reader:
        reply = self._reply_format(request, prompt)
        chat = request.prompt if isinstance(request.prompt, Chat) else None
        calling = reply.calling if chat and chat.structured else None
        vocabulary = self._vocabulary
        if reply.constrained:  # the text must be exactly the bytes that the grammar matched
            spelled = self._grammar_tokenizer.spelled
            detokenizer = Detokenizer(vocabulary, spelled, (), self._first_space, tidy=None)
        else:
            spelled = {} if chat is None else self._markers if chat.tools else self._thinking_markers
            context = prompt.token_ids if prompt.continued and not self._encoder_decoder else ()
            detokenizer = Detokenizer(vocabulary, spelled, context, vocabulary.drops_first_space, vocabulary.tidy)
        return Reader(
            detokenizer,
            ThinkingSplitter(reply.thinking),
            CallSplitter(calling.form, calling.tools, reply.expect) if calling else None,
            StopFilter(stop),
            stop_ids={
                token_id: raw.decode()
                for token_id, raw in vocabulary.spell(stop).items()
                if token_id in vocabulary.special and token_id not in spelled
            },
            single_call=bool(calling and not calling.parallel),
        )

    def token(self, token_id: int) -> Token:
        return self._vocabulary.token(token_id)

    def tokenize(self, text: str, add_special_tokens: bool) -> list[Span]:
        return self._encoder.tokenize(text, add_special_tokens)

    def _reply_format(self, request: Request, prompt: Prompt) -> ReplyFormat:
        calling = self._calling(request.prompt) if isinstance(request.prompt, Chat) else None
        reply = ReplyFormat(request.grammar, calling, prompt.thinking)
        if reply.constrained and prompt.thinking is Thinking.POSSIBLE and not self._thinks:
            return replace(reply, thinking=Thinking.OVER)
        return reply

    def _calling(self, chat: Chat) -> Calling | None:
        required = chat.tool_choice == "required"
        if chat.tool_choice == "none" or not (chat.tools or required):
            return None
        if self._form is None:
            if not (chat.structured or required):
                return None
            raise InvalidRequest(
                "this model's chat template shows no known form of tool call; its `tool_format` setting can name one",
                "tools",
            )
        calling = Calling.of(chat, self._form)
        if not calling.tools:
            wanted = f"the tool '{chat.forced_tool}'" if chat.forced_tool else "a tool"
            raise InvalidRequest(f"tool_choice asks for {wanted}, which `tools` does not have", "tool_choice")
        return calling
