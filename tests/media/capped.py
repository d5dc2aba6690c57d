"""Run as a program: prepares the largest allowed image and the first refused one, each under a cap on memory."""

import asyncio
import resource
import sys

import psutil

from deployments.config import MEGABYTE, Settings
from deployments.media.pipeline import MediaPipeline
from deployments.protocol import MediaSource
from deployments.protocol.errors import InvalidRequest
from tests.media.samples import transparent_png


def allow(megabytes):
    cap = psutil.Process().memory_info().data + megabytes * MEGABYTE
    resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))


async def main(source):
    settings = Settings(models={"model": {"family": "vision", "source": source}})
    pipeline = MediaPipeline(settings)
    width = 12_000
    height = settings.limits.pixels // width
    small, largest, refused = (
        [MediaSource("image", transparent_png(*size))] for size in ((64, 64), (width, height), (width, height + 1))
    )
    await pipeline.prepare("model", small)
    allow(64)
    try:
        await pipeline.prepare("model", refused)
    except InvalidRequest as refusal:
        print(refusal)
    allow(1024)
    (media,) = await pipeline.prepare("model", largest)
    print(f"darkest value: {media.tensors['pixel_values'].min():.1f}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
