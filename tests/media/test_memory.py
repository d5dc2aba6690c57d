import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_the_largest_image_and_the_first_refused_one_under_a_cap(pytestconfig):
    command = [sys.executable, "-m", "tests.media.capped", "HuggingFaceTB/SmolVLM-256M-Instruct"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "image 1: 12000x10001 is more than 120000000 pixels (limits.pixels)",
        "darkest value: 1.0",  # transparent, so white
    ], result.stderr
