"""The adapter linked statically, in a registry of the size that a selective build gives it."""

import os
import subprocess
from pathlib import Path

import executorch.runtime
import pytest
import torch
import yaml
from executorch.codegen.tools.gen_oplist import gen_oplist
from executorch.exir import to_edge
from executorch.extension.llm.cache.update_and_attend import update_and_attend
from harness import Function

from custom_sdpa import _library

TESTS = Path(__file__).parent
MODULE = TESTS.parent / "adapter/selective_build.cmake"


def run(*command, **environment):
    command = list(map(str, command))
    env = os.environ | environment
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def output_of(*command, **environment):
    result = run(*command, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def attend(q, k, v, position):
    # Over one key, the other two ops return their value.
    out = update_and_attend(q, k, v, position, 0, 1.0, torch.float32)
    return torch.ops.llama.custom_sdpa(q, k, torch.ops.custom_sdpa.general_sdpa(q, k, out), 0)


def test_a_static_program_runs_with_the_entries_that_executorch_reserves(tmp_path):
    model, selected = tmp_path / "model.pte", tmp_path / "selected_operators.yaml"
    inputs = (*(torch.zeros(1, 1, 1, 1) for _ in range(3)), torch.tensor([[0]]))
    model.write_bytes(to_edge(torch.export.export(Function(attend), inputs)).to_executorch().buffer)
    gen_oplist(selected, model_file_path=str(model))
    kernels = yaml.safe_load(selected.read_text())["et_kernel_metadata"]
    reserved = sum(len(keys) for name, keys in kernels.items() if not name.startswith("aten::"))

    output_of(
        *("cmake", "-S", TESTS / "selective", "-B", tmp_path, "-G", "Ninja"),
        f"-DCMAKE_PREFIX_PATH={Path(executorch.runtime.__file__).parents[1]}",
        f"-DCMAKE_PROJECT_INCLUDE={TESTS / 'built_library.cmake'}",
        f"-DBUILT_LIBRARY={_library.PATH}",
        f"-DEXECUTORCH_SELECT_OPS_MODEL={model}",
    )
    output_of("cmake", "--build", tmp_path)
    program = tmp_path / "selective"
    assert "libcustom_sdpa" not in output_of("readelf", "-d", program)
    assert output_of(program, model, FREE_ENTRIES=str(reserved)) == "2 3 refused 5 7 calls=12\n"
    # Shows that the registry was full.
    assert run(program, model, FREE_ENTRIES=str(reserved - 1)).returncode != 0


@pytest.mark.parametrize(
    ("variables", "ops"),
    [
        ({}, None),
        ({"EXECUTORCH_SELECT_OPS_LIST": "aten::add.out"}, ""),
        (
            {"EXECUTORCH_SELECT_OPS_LIST": "aten::add.out,llama::update_cache.out"},
            "llama::update_cache",
        ),
        ({"EXECUTORCH_SELECT_OPS_LIST": "llama::update_cache.out", "MAX_KERNEL_NUM": 500}, None),
        ({"EXECUTORCH_SELECT_OPS_YAML": "ops.yaml"}, "custom_sdpa::general_sdpa"),
        (
            {"CUSTOM_SDPA_EXECUTORCH_OPS": "kvcache::update_and_attend"},
            "kvcache::update_and_attend",
        ),
    ],
)
def test_the_ops_that_each_kind_of_selection_gives(variables, ops, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.yaml").write_text("- op: custom_sdpa::general_sdpa.out\n# llama::custom_sdpa.out\n")
    Path("select.cmake").write_text(f'include("{MODULE}")\ncustom_sdpa_selection_definition(x)\n')
    options = [f"-D{name}={value}" for name, value in variables.items()]
    output = output_of("cmake", *options, "-P", "select.cmake")
    assert output == "" if ops is None else output.endswith(f"registers only [{ops}]\n")
