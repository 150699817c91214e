"""The package as a user gets it: built by pip, in an empty environment, outside the checkout."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
RAMP = """
import ctypes, custom_sdpa, importlib.metadata, numpy as np
zeros = np.zeros((1, 1, 5, 8), np.float32)
ramp = zeros + np.arange(5, dtype=np.float32)[:, None]
out = custom_sdpa.scaled_dot_product_attention(zeros, zeros, ramp, is_causal=True)
np.testing.assert_allclose(out, ramp / 2, rtol=1e-6)
found = custom_sdpa.capabilities()
assert found.version == importlib.metadata.version("custom-sdpa")
assert not found.built_with_cuda
assert ctypes.CDLL(custom_sdpa._library.PATH).custom_sdpa_out
assert "libopenblas" not in open("/proc/self/maps").read()
"""


def test_a_wheel_installs_and_computes(tmp_path):
    environment = dict(os.environ, CUSTOM_SDPA_CUDA="0")
    for name in ("PYTHONPATH", "CUSTOM_SDPA_LIBRARY"):
        environment.pop(name, None)

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("custom_sdpa-*-cp310-abi3-*manylinux_2_17_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        # The ExecuTorch adapter is compiled from these.
        assert "custom_sdpa/executorch/adapter/ops.cpp" in archive.namelist()
        assert "custom_sdpa/include/custom_sdpa.h" in archive.namelist()
        versions = re.findall(rb"GLIBC_2\.(\d+)", archive.read("custom_sdpa/_native.abi3.so"))
        assert max(map(int, versions)) <= 17
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", wheel)
    run(python, "-c", RAMP)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    run(python, "-c", "\n".join(code for code in snippets if not re.search("torch|transf", code)))
