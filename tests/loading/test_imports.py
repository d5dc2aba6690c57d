import subprocess
import sys

from tests.support.paths import worker_on

SCRIPT = """
import sys
from unittest.mock import Mock
from deployments.config import ModelSettings
from deployments.loading.imports import import_transformers

settings = ModelSettings(family="causal", source=sys.argv[1])
import_transformers(settings, on_gpu=False)
from deployments.engine.cpu import setup
from deployments.worker.worker import Worker

setup.build_step = Mock(side_effect=setup.BuildFailed("left out of this test"))
worker = Worker("model", settings, None, "cpu")
print(*worker.info().fast_paths)
print(*{"torchvision", "scipy", "sklearn", "peft", "sympy", "triton", "torch._dynamo"} & sys.modules.keys())
worker.close()

from transformers import masking_utils
with masking_utils.TransformGetItemToIndex():
    print("torch._dynamo.eval_frame" in sys.modules)
"""


async def test_a_restart_imports_no_compiler_and_nothing_for_images_or_training(llama):
    async with worker_on("kernels", "causal", llama):
        pass
    result = subprocess.run([sys.executable, "-c", SCRIPT, llama], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["cpu_kernels", "", "True"], result.stderr
