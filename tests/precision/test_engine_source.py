"""What Tiercel uses of Transformer Engine, checked against its source. tests/cuda runs it, but computes no value."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, require

USERS = [ROOT / "workers" / "tiercel" / name for name in ("precision/engine.py", "doctor/checkup.py")]
PACKAGES = {"te": "pytorch", "recipes": "common/recipe"}


@pytest.fixture
def source():
    folder = Path(sys.prefix, "engine-source", "transformer_engine")
    require(folder.exists(), "`make test` downloads Transformer Engine's source")
    return folder


def definition(source, module, name):
    """Follow imports to the class or function."""
    file = source / module / "__init__.py" if (source / module).is_dir() else source / f"{module}.py"
    for node in ast.parse(file.read_text()).body:
        if getattr(node, "name", None) == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            base = file.parents[node.level - 1].relative_to(source) if node.level else Path()
            return definition(source, base / node.module.removeprefix("transformer_engine.").replace(".", "/"), name)
    pytest.fail(f"{module} has no {name}")


def parameters(node, method="__init__"):
    if isinstance(node, ast.FunctionDef):
        return [argument.arg for argument in node.args.args if argument.arg != "self"]
    found = [parameters(member) for member in node.body if getattr(member, "name", None) == method]
    return found[0] if found else [member.target.id for member in node.body if isinstance(member, ast.AnnAssign)]


def test_every_name_and_keyword_exists(source):
    def is_engines(node):
        return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in PACKAGES

    nodes = [node for file in USERS for node in ast.walk(ast.parse(file.read_text()))]
    found = {n.attr: definition(source, PACKAGES[n.value.id], n.attr) for n in nodes if is_engines(n)}
    assert len(found) > 12
    for call in (node for node in nodes if isinstance(node, ast.Call) and is_engines(node.func)):
        assert {keyword.arg for keyword in call.keywords} <= set(parameters(found[call.func.attr])), ast.unparse(call)


@pytest.mark.parametrize(
    ("name", "method", "leading"),
    [
        ("Linear", "__init__", "in_features out_features"),
        ("GroupedLinear", "__init__", "num_gemms in_features out_features"),
        ("GroupedLinear", "forward", "inp m_splits"),
        ("Fp8Padding", "forward", "inp m_splits"),
        ("Fp8Unpadding", "forward", "inp m_splits"),
        ("DotProductAttention", "__init__", "num_attention_heads kv_channels"),
        ("DotProductAttention", "forward", "query_layer key_layer value_layer"),
    ],
)
def test_positional_arguments(source, name, method, leading):
    assert " ".join(parameters(definition(source, "pytorch", name), method)).startswith(leading)


@pytest.mark.parametrize(
    ("module", "name", "relied_on"),
    [
        ("pytorch", "Linear", "[getattr(self, name) for name in self.weight_names]"),
        ("pytorch", "GroupedLinear", "[getattr(self, f'weight{i}') for i in range(self.num_gemms)]"),
        ("pytorch", "GroupedLinear", "{'input': 0, 'weight': 1, 'output': 2, 'grad_output': 0, 'grad_input': 1}"),
        ("pytorch", "GroupedLinear", "{'fwd': 3, 'bwd': 2}"),
        ("pytorch", "DotProductAttention", "fp8_output: Optional[bool]"),
        ("pytorch", "checkpoint", "kwargs.pop('use_reentrant'"),
        ("pytorch/module/base", "TransformerEngineBaseModule", "def init_fp8_metadata(self, num_gemms"),
        ("pytorch/module/base", "TransformerEngineBaseModule", "self.fp8_meta['scaling_fwd'].scale"),
        ("pytorch/module/base", "TransformerEngineBaseModule", "self.fp8_meta['scaling_bwd'].amax_history"),
        ("pytorch", "Linear", "is_first_microbatch: Optional[bool]"),
        ("pytorch", "GroupedLinear", "is_first_microbatch: Optional[bool]"),
        ("pytorch", "Linear", "self.fuse_wgrad_accumulation = fuse_wgrad_accumulation"),
        ("common/recipe", "Format", "HYBRID = "),
    ],
)
def test_internals_that_are_relied_on(source, module, name, relied_on):
    assert relied_on in ast.unparse(definition(source, module, name))


@pytest.mark.thorough
@pytest.mark.slow
def test_an_engine_that_cannot_load_does_not_break_megatron(source):
    command = [sys.executable, "-c", "import tiercel; tiercel.load"]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": str(source.parent)}).returncode == 0
