"""One replica of one model, without Ray: requests in, events out."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
import transformers

from deployments.architectures import runner_class
from deployments.architectures.media_inputs import media_inputs, place
from deployments.config import MEGABYTE, Limits, ModelSettings
from deployments.engine.batching import Batching, start_batching
from deployments.engine.core import Engine
from deployments.engine.cpu.setup import tune_for_cpu
from deployments.engine.cuda.setup import tune_for_gpu
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.generate import Generation
from deployments.engine.job import Job
from deployments.engine.runner import Unbatchable
from deployments.engine.sampling.sampler import Sampler
from deployments.engine.tuner import Tuner
from deployments.loading.failures import explaining
from deployments.loading.model import context_length, load_model
from deployments.loading.quantization import quantize
from deployments.loading.tokenizers import load_processor, load_tokenizer
from deployments.protocol import EngineLoad, Event, Media, ModelInfo, Request, Span
from deployments.protocol.errors import InvalidRequest, LoadFailed, Overloaded
from deployments.text.codec import TextCodec
from deployments.worker.decoding import Rules, checkpoint_parameters, token_ids
from deployments.worker.outputs import ChoiceDecoder, Outbox

logger = logging.getLogger(__name__)

# All of a replica's streams together send about this many messages a second. On the CPU each one takes time from
# the model; beside a GPU the cores are free.
_MESSAGES_A_SECOND = {"cpu": 25, "cuda": 400}
_LONGEST_INTERVAL = 0.5


class Worker:
    """The constructor blocks while the model downloads and loads."""

    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        limits: Limits,
        device: str,
        *,
        gpu_share: float = 1.0,
        threads: int | None = None,
    ) -> None:
        self._name = name
        self._settings = settings
        self._device = device
        self._requests = 0
        self._streams = 0
        self._encodings = EncoderCache(int(settings.media_cache_mb * MEGABYTE))
        if threads := threads or settings.threads:
            torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        started = time.monotonic()
        # A thread that has run torch keeps an OpenMP team for life, and a second team makes the engine's sleep
        # between operators. So the loading thread ends.
        with ThreadPoolExecutor(1) as loader, explaining("the model"):
            loader.submit(self._load, limits, gpu_share).result()
        self._tuner = self._start_tuning()
        info = self.info()
        seconds = time.monotonic() - started
        logger.info("Loaded %s in %.0f s: %s engine, %s on %s", name, seconds, info.engine, info.dtype, device)

    async def generate(self, request: Request, media: Sequence[Media] = ()) -> AsyncGenerator[list[Event], None]:
        if self._requests >= self._settings.capacity:
            raise Overloaded(f"'{self._name}' has {self._settings.max_queue} requests waiting already (max_queue)")
        outbox = Outbox(request, self._stream_interval)
        jobs: list[Job] = []
        self._requests += 1
        self._streams += request.stream
        try:
            jobs = await asyncio.to_thread(self._make_jobs, request, media, outbox)
            self.engine.submit(jobs)
            async for events in outbox.batches():
                yield events
        finally:
            self._requests -= 1
            self._streams -= request.stream
            for job in jobs:
                job.ended = True

    async def tokenize(self, text: str, add_special_tokens: bool) -> list[Span]:
        return await asyncio.to_thread(self._codec.tokenize, text, add_special_tokens)

    def info(self) -> ModelInfo:
        return ModelInfo(
            engine="batched" if self.engine.batching else "generate",
            compiled=self._tuner.state if self._tuner else "off",
            device=self._device,
            dtype=self._dtype,
            max_context=self.rules.context,
            defaults=self.rules.effective_defaults,
            has_chat_template=self._codec.has_chat_template,
        )

    def load(self) -> EngineLoad:
        jobs, hits, misses = len(self.engine.jobs), self._encodings.hits, self._encodings.misses
        if not self.engine.batching:
            return EngineLoad(waiting=max(jobs - 1, 0), running=min(jobs, 1))
        scheduler = self.engine.batching.scheduler
        running, pages = len(scheduler.running), scheduler.pages
        return EngineLoad(max(jobs - running, 0), running, len(pages.holders), pages.total, hits, misses)

    def check_health(self) -> None:
        self.engine.check_health()

    def close(self) -> None:
        if self._tuner:
            self._tuner.close()
        self.engine.close()

    @torch.no_grad()
    def _load(self, limits: Limits, gpu_share: float) -> None:
        settings = self._settings
        model = self._model = load_model(settings, self._device, gpu_share)
        self._dtype = str(model.dtype).removeprefix("torch.")
        processor = load_processor(settings) if settings.traits.reads_media else None
        tokenizer = self._tokenizer = processor.tokenizer if processor else load_tokenizer(settings)
        text_config, stated = model.config.get_text_config(decoder=True), model.generation_config
        rows = text_config.vocab_size
        ends = [getattr(each, "eos_token_id", None) for each in (tokenizer, model.config, text_config, stated)]
        eos_ids = frozenset(token for token in token_ids(ends) if 0 <= token < rows)
        encoder_decoder = model.config.is_encoder_decoder
        self._start_token = next(iter(token_ids([stated.decoder_start_token_id, stated.bos_token_id])), None)
        if encoder_decoder and self._start_token is None:
            raise LoadFailed("the checkpoint states no decoder_start_token_id")
        self._codec = TextCodec(
            tokenizer, processor, eos_ids=eos_ids, encoder_decoder=encoder_decoder, tool_format=settings.tool_format
        )
        self._rows = model.get_input_embeddings().weight.shape[0]
        if self._codec.vocab_size > self._rows:
            logger.warning("The tokenizer has %d tokens, but the weights only %d", self._codec.vocab_size, self._rows)
        context = context_length(model, settings.max_context)
        batching = self._start_batching(context, gpu_share)
        self.rules = Rules(
            settings.defaults,
            checkpoint_parameters(stated.to_diff_dict()),
            eos_ids,
            vocab_size=min(self._codec.vocab_size, rows),
            context=batching.context if batching else context,
            encoder_decoder=encoder_decoder,
            new_tokens_limit=limits.new_tokens,
        )
        self._sampling_device = model.device
        self.engine = Engine(model, Generation(model, partial(media_inputs, model)), batching)

    def _start_batching(self, context: int, gpu_share: float) -> Batching | None:
        try:
            runner = runner_class(self._model, self._settings.traits)(self._model, self._encodings)
            if self._settings.quantize:
                quantize(self._model, runner.unpacked_modules())
            batching = start_batching(runner, self._settings, context, gpu_share)
        except Unbatchable as reason:
            logger.warning("%s runs one request at a time, through transformers' generate: %s", self._name, reason)
            if self._settings.quantize:
                quantize(self._model)
            return None
        if batching.context < context:
            logger.warning("%s: the pool holds %d tokens of context; `cache_mb` sets it", self._name, batching.context)
        return batching

    def _start_tuning(self) -> Tuner | None:
        if not (self._settings.compile and self.engine.batching):
            return None
        runner = self.engine.batching.runner
        if self._device == "cpu" and runner.dtype != torch.float32:
            logger.warning("%s: the fast CPU kernels compute in float32, so `dtype` turns them off", self._name)
            return None
        return Tuner(self._name, self.engine, runner, tune_for_cpu if self._device == "cpu" else tune_for_gpu)

    def _make_jobs(self, request: Request, media: Sequence[Media], outbox: Outbox) -> list[Job]:
        if request.truncate is not None:
            request = replace(request, truncate=min(request.truncate, self.rules.prompt_room(request)))
        prompt = self._codec.encode(request, media, self.rules.context)
        tokens = prompt.token_ids
        decoding = self.rules.resolve(request, len(tokens))
        if (largest := max(tokens)) >= self._rows:
            raise InvalidRequest(f"the prompt holds token {largest}, but the model has weights for {self._rows} tokens")
        scored = request.echo and request.logprobs is not None
        if scored and self.rules.encoder_decoder and request.conventions.needs_prompt_logprobs:
            raise InvalidRequest("an encoder-decoder model gives no log-probabilities for its prompt", "echo")
        constraint = self._codec.constraint(request, prompt, decoding.eos_ids)
        if constraint and decoding.beams > 1:
            raise InvalidRequest("a grammar does not work with beam search; set num_beams to 1", "num_beams")
        placed = place(self._model.config, self._tokenizer, tokens, media) if self._settings.traits.reads_media else []
        seed = secrets.randbits(53) if decoding.parameters.seed is None else decoding.parameters.seed
        jobs = []
        for index in range(request.n):
            if self.rules.encoder_decoder:
                job = Job(tokens=token_ids(self._start_token), source=tokens, media=placed)
            else:
                job = Job(tokens=list(tokens), media=placed, scored=scored)
            own = constraint and constraint.copy()
            job.sampler = Sampler(decoding, job, self._sampling_device, (seed + index) % 2**64, own)
            reader = self._codec.reader(request, prompt, decoding.parameters.stop or ())
            job.listener = ChoiceDecoder(index, job, request, self._codec, reader, outbox)
            jobs.append(job)
        return jobs

    def _stream_interval(self) -> float:
        return min(self._streams / _MESSAGES_A_SECOND[self._device], _LONGEST_INTERVAL)
