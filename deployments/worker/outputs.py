"""From one sequence's tokens to the events of its choice: text, thinking, tool calls and stop strings."""

from collections.abc import Iterator
from dataclasses import replace

from deployments.engine.sampling.params import Sample, SamplingParams
from deployments.engine.sequence import Output
from deployments.protocol import Event, Finish, FinishReason, Token
from deployments.text.codec import TextCodec
from deployments.text.reader import Reader


class ChoiceDecoder:
    """The engine may run ahead of it, so whatever follows a stop string is dropped and not counted."""

    def __init__(
        self, index: int, prompt: list[int], echo: bool, params: SamplingParams, codec: TextCodec, reader: Reader
    ) -> None:
        self.may_stop = reader.may_stop  # whether its text can end the choice before the engine does
        self.finished = False
        self._index = index
        self._prompt = prompt
        self._echo = echo
        self._params = params
        self._codec = codec
        self._reader = reader
        self._generated = 0
        self._first_token_seconds = 0.0

    def decode(self, output: Output, seconds: float) -> Iterator[Event]:
        """An event for each token. `seconds` is when the engine gave the output, from the request's arrival."""
        samples = output.samples or ((None,) if output.finish_reason else ())
        for count, sample in enumerate(samples, 1):
            if self.finished:
                return
            yield self._event(sample, output.finish_reason if count == len(samples) else None, output, seconds)

    def _event(self, sample: Sample | None, reason: FinishReason | None, output: Output, seconds: float) -> Event:
        first = not self._generated
        if first:
            self._first_token_seconds = seconds
        self._generated += sample is not None
        pieces = [self._reader.push(sample.token)] if sample and reason != "eos_token" else []
        stopped = any(piece.stopped for piece in pieces)
        if reason or stopped:
            pieces.append(self._reader.finish(cut_off=reason == "length" and not stopped))
            reason = "stop_sequence" if stopped or pieces[-1].stopped else reason
            self.finished = True
        return Event(
            self._index,
            self._token(sample) if sample else None,
            "".join(piece.text for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            tuple(call for piece in pieces for call in piece.calls),
            self._echoed(output.prompt_scores) if first and self._echo else (),
            self._finish(reason, output, seconds) if reason else None,
            queue_seconds=max(0.0, seconds - output.computing_seconds) if first else 0.0,
            prefill_seconds=output.computing_seconds if first else 0.0,
            prompt_tokens=len(self._prompt) if first else 0,
            cached_tokens=output.cached_tokens if first else 0,
        )

    def _token(self, sample: Sample) -> Token:
        token = self._codec.token(sample.token)
        if sample.logprob is None:
            return token
        alternatives = tuple(replace(self._codec.token(other), logprob=value) for other, value in sample.alternatives)
        return replace(token, logprob=sample.logprob, alternatives=alternatives)

    def _echoed(self, scores: tuple[Sample, ...]) -> tuple[Token, ...]:
        unscored = map(Sample, self._prompt[: len(self._prompt) - len(scores)])
        return tuple(map(self._token, [*unscored, *scores]))

    def _finish(self, reason: FinishReason, output: Output, seconds: float) -> Finish:
        return Finish(
            reason,
            prompt_tokens=len(self._prompt),
            completion_tokens=self._generated,
            cached_tokens=output.cached_tokens,
            seed=self._params.seed if self._params.sampled else None,
            first_token_seconds=self._first_token_seconds,
            seconds=seconds,
            stop=self._reader.stop,
        )
