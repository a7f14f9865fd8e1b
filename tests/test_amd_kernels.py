"""Every Triton kernel compiles for AMD's GPUs."""

import ast
import os
import sys

import pytest
from conftest import ROOT, command


def kernels_in(source, module):
    """The functions under a `jit` decorator. Any other use of `jit` fails, as it could make a kernel unseen."""
    nodes = list(ast.walk(ast.parse(source)))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    kernels = [each for each in functions if any("triton.jit" in ast.unparse(line) for line in each.decorator_list)]
    words = [getattr(node, field, None) for node in nodes for field in ("attr", "name")]
    assert words.count("jit") + words.count("JITFunction") == len(kernels), f"{module}: write kernels as @triton.jit"
    return {f"{module}.{kernel.name}" for kernel in kernels}


def all_kernels():
    kernels = set()
    for path in (ROOT / "collective_truth").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if "triton" in (source := path.read_text()):
            kernels |= kernels_in(source, module)
    return kernels


@pytest.mark.parametrize("source", ["from triton import jit as compiled", "import triton\nkernel = triton.jit(f)"])
def test_a_kernel_cannot_hide_from_the_search(source):
    with pytest.raises(AssertionError, match="write kernels as"):
        kernels_in(source, "module")


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_every_kernel_compiles(architecture, tmp_path, monkeypatch):
    if not os.environ.get("COLLECTIVE_TRUTH_CI"):
        pytest.importorskip("triton", minversion="3.4", reason="needs a Triton that knows all these GPUs")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    env = {"TRITON_CACHE_DIR": str(tmp_path)}
    ran = command(ROOT / "tests/amd_kernels.py", architecture, prefix=[sys.executable], env=env, timeout=900)
    assert ran.code == 0, ran.err
    assert set(ran.json) == all_kernels(), "launch every kernel in tests/amd_kernels.py"
    # Filling and checking; and four widths of integer and four types of float.
    least = {"memory.kernel.sweep": 2, "memory.stamps._stamp": 2, "watcher.kernel.digest": 8}
    assert all(ran.json[f"collective_truth.{name}"] >= variants for name, variants in least.items()), ran.json
