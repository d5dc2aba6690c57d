"""The unbatched path: transformers' own `generate`, for other architectures and for beam search."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig

from deployments.engine.job import Job
from deployments.engine.sampling.sampler import Sample, sample, score
from deployments.engine.tasks import pause

_OURS = {"stop", "seed", "ignore_eos", "logit_bias", "frequency_penalty", "presence_penalty", "max_length"}


class Generation:
    """`media_inputs` gives the model's arguments for a job's images and videos."""

    def __init__(self, model: Any, media_inputs: Callable[[Job], dict[str, torch.Tensor]]) -> None:
        self._model = model
        self._media_inputs = media_inputs
        # The checkpoint's settings are already in each job's parameters; left here, they would apply twice.
        stated = model.generation_config
        model.generation_config = GenerationConfig(
            bos_token_id=stated.bos_token_id,
            decoder_start_token_id=stated.decoder_start_token_id,
            pad_token_id=stated.pad_token_id or 0,
        )

    def run(self, jobs: list[Job]) -> None:
        """One job, or all the choices of one beam search."""
        job = jobs[0]
        inputs = self._inputs(job)
        if job.scoring:
            logits = self._model(**inputs, use_cache=False).logits[0]
            for each in jobs:
                each.score_prompt(logits, 0)
        if not job.sampler.decoding.max_new_tokens:
            for each in jobs:
                each.advance(None)
        elif job.sampler.decoding.beams > 1:
            self._search(jobs, inputs)
        else:
            self._follow(job, inputs)

    def _inputs(self, job: Job) -> dict[str, torch.Tensor]:
        tokens = torch.tensor([job.source or job.tokens])
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if job.source:
            inputs["decoder_input_ids"] = torch.tensor([job.tokens])
        inputs |= self._media_inputs(job) if job.media else {}
        device, dtype = self._model.device, self._model.dtype
        return {name: each.to(device, dtype if each.is_floating_point() else None) for name, each in inputs.items()}

    def _follow(self, job: Job, inputs: dict[str, torch.Tensor]) -> None:
        """Our sampler chooses and `generate` follows, so every parameter means the same on both paths."""

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            job.advance(sample(logits, [job.sampler])[0])
            pause()
            forced = torch.full_like(logits, -torch.inf)
            forced[0, job.tokens[-1]] = 0
            return forced

        self._model.generate(
            **inputs,
            max_new_tokens=job.sampler.decoding.max_new_tokens - job.generated,
            logits_processor=[choose],
            stopping_criteria=[lambda tokens, *_, **__: torch.full((1,), job.ended, device=tokens.device)],
        )

    def _search(self, jobs: list[Job], inputs: dict[str, torch.Tensor]) -> None:
        """The best beams are known only at the end, so their tokens are all reported then."""
        decoding, start = jobs[0].sampler.decoding, len(jobs[0].tokens)
        settings = {"top_k": 0} | decoding.parameters.model_dump(mode="json", exclude_none=True, exclude=_OURS)
        if not decoding.sampled:
            for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"):
                settings.pop(name, None)
        settings |= {
            "do_sample": decoding.sampled,
            "max_new_tokens": decoding.max_new_tokens,
            "eos_token_id": sorted(decoding.eos_ids) or None,
            "sequence_bias": [[[token], bias] for token, bias in (decoding.parameters.logit_bias or {}).items()]
            or None,
            "bad_words_ids": decoding.bad_words or None,
            "num_return_sequences": len(jobs),
            "output_logits": decoding.logprobs is not None,
        }

        def drop_padding(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            pause()
            scores[:, decoding.vocab_size :] = -torch.inf
            return scores

        torch.manual_seed(jobs[0].sampler.seed)  # nothing else in the engine draws from the global generator
        found = self._model.generate(
            **inputs, **settings, logits_processor=[drop_padding], return_dict_in_generate=True
        )
        for index, job in enumerate(jobs):
            for offset, token in enumerate(found.sequences[index, start:].tolist()):
                if job.ended:
                    break
                if decoding.logprobs is None:
                    job.advance(Sample(token))
                else:
                    logits = found.logits[offset][found.beam_indices[index, offset]]
                    job.advance(score(logits[None], [token], decoding.logprobs)[0])
