"""The package as a user gets it: built by pip, in an empty environment, outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
RAMP = """
import custom_sdpa._plain, importlib.metadata, numpy as np
zeros = np.zeros((1, 1, 5, 8), np.float32)
ramp = zeros + np.arange(5, dtype=np.float32)[:, None]
out = custom_sdpa.scaled_dot_product_attention(zeros, zeros, ramp, is_causal=True)
np.testing.assert_allclose(out, ramp / 2, rtol=1e-6)
found = custom_sdpa.capabilities()
assert found.version == importlib.metadata.version("custom-sdpa")
assert not found.built_with_cuda
assert "libopenblas" not in open("/proc/self/maps").read()
"""


def test_a_wheel_installs_and_computes(tmp_path):
    environment = dict(os.environ, CUSTOM_SDPA_CUDA="0")
    for name in ("PYTHONPATH", "CUSTOM_SDPA_LIBRARY"):
        environment.pop(name, None)

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("custom_sdpa-*-cp310-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "custom_sdpa/executorch/adapter/include/custom_sdpa.h" in archive.namelist()
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", wheel)
    run(python, "-c", RAMP)
