"""Vision-language models: media are encoded once, and their embeddings take the place of placeholder tokens."""

import inspect
from bisect import bisect_left
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from deployments.architectures.media_inputs import media_inputs
from deployments.engine.runner import Runner
from deployments.engine.sequence import Chunk, PlacedMedia, Sequence
from deployments.engine.step import Step
from deployments.protocol import Media

_CPU_TILES = 2  # encoded together; more only spill out of the processor's caches


@dataclass
class EncodedMedia:
    embeddings: list[tuple[PlacedMedia, torch.Tensor]]  # [its placeholders, hidden]
    positions: np.ndarray | None = None  # [3, prompt], where a model has three axes


class VisionRunner(Runner):
    """For SmolVLM, Idefics3 and LLaVA, whose text decoder treats an image's embeddings as any others."""

    def prepare(self, sequence: Sequence) -> None:
        needed = [placed for placed in sequence.media if placed.positions[-1] >= sequence.computed]
        seen = EncodedMedia([])
        for placed in needed:
            encoded = self.encodings.get(placed.media.digest, partial(self._encode, placed.media))
            if len(encoded) != len(placed.positions):
                raise ValueError(f"{len(encoded)} embeddings for {len(placed.positions)} placeholder tokens")
            seen.embeddings.append((placed, encoded))
        sequence.preparation = seen

    def step(self, chunks: list[Chunk]) -> Step:
        step = super().step(chunks)
        embeddings = step.tensors["embeddings"] = self.model.get_input_embeddings()(step.tensors.pop("tokens"))
        offset = 0
        for chunk in chunks:
            for placed, encoded in chunk.sequence.preparation.embeddings if chunk.sequence.preparation else ():
                first, last = (bisect_left(placed.positions, edge) for edge in (chunk.start, chunk.stop))
                if first < last:
                    rows = np.array(placed.positions[first:last]) - chunk.start + offset
                    embeddings[0, self.tensor(rows)] = encoded[first:last]
            offset += chunk.size
        return step

    def _encode(self, media: Media) -> torch.Tensor:
        video = "pixel_values_videos" in media.tensors
        encode = self.model.model.get_video_features if video else self.model.model.get_image_features
        accepted = inspect.signature(encode).parameters
        tensors = {name: torch.tensor(array) for name, array in media.tensors.items() if name in accepted}
        parts = [tensors]
        if not video and tensors["pixel_values"].ndim == 5:  # [1, tiles, ...]: each tile is encoded on its own
            size = _CPU_TILES if self.device.type == "cpu" else 32
            split = zip(*(tensor.split(size, dim=1) for tensor in tensors.values()), strict=True)
            parts = [dict(zip(tensors, part, strict=True)) for part in split]
        features = []
        for part in parts:
            moved = {
                name: each.to(self.device, self.dtype if each.is_floating_point() else None)
                for name, each in part.items()
            }
            features += [each.flatten(0, -2) for each in encode(**moved, return_dict=True).pooler_output]
        return torch.cat(features).to(self.device, self.dtype)


class QwenVisionRunner(VisionRunner):
    """Adds Qwen's positions, which run over time, height and width inside an image."""

    def prepare(self, sequence: Sequence) -> None:
        super().prepare(sequence)
        if sequence.media:
            inputs = media_inputs(self.model, sequence, pixels=False)
            inputs["mm_token_type_ids"] = inputs["mm_token_type_ids"][:, : sequence.prompt_length]
            prompt = torch.tensor([sequence.tokens[: sequence.prompt_length]])
            sequence.preparation.positions = self.model.model.get_rope_index(prompt, **inputs)[0][:, 0].numpy()

    def step(self, chunks: list[Chunk]) -> Step:
        step = super().step(chunks)
        step.tensors["positions"] = self.tensor(
            np.concatenate([_positions(chunk) for chunk in chunks], axis=1)[:, None]
        )
        return step


def _positions(chunk: Chunk) -> np.ndarray:
    """[3, the chunk's tokens]. After the prompt, all three axes count on from its largest position."""
    positions = np.tile(np.arange(chunk.start, chunk.stop), (3, 1))
    seen = chunk.sequence.preparation
    if seen is not None and seen.positions is not None:
        known = seen.positions[:, chunk.start : chunk.stop]
        positions += seen.positions.max() + 1 - seen.positions.shape[1]
        positions[:, : known.shape[1]] = known
    return positions
