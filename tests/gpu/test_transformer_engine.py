"""Parity of Transformer Engine's layers with `transformers`. Run by `make test-gpu`."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from bridge.training.config import FP8
from tests.support import parse_layout

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("transformer_engine")),
    reason="needs a GPU and Transformer Engine",
)

_SIZES = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 24, "num_experts_per_tok": 8}


@pytest.fixture
def assert_verified(tiny):
    def check(family, layout):
        ranks, settings = parse_layout(layout)
        if ranks > torch.cuda.device_count():
            pytest.skip("needs more GPUs")
        folder = tiny(family, dtype=torch.bfloat16, **_SIZES)
        # In a new process, as the choice of backend and of TF32 holds for a whole one.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NVTE_")}
        words = ["verify", folder, "--nproc", str(ranks), "model.transformer_impl=transformer_engine", *settings]
        result = subprocess.run(
            [sys.executable, "-m", "bridge", *words], env=environment, text=True, capture_output=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return check


@pytest.mark.parametrize("precision", ["fp32", "bf16_mixed"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_vl_moe"])
def test_parity(assert_verified, family, precision):
    assert_verified(family, f"mixed_precision={precision} recompute=full")


@pytest.mark.parametrize("backend", ["auto", "flash"])
@pytest.mark.parametrize("layout", ["", "tp=2", "tp=4", "cp=2", "cp=3", "cp=2 model.cp_comm_type=a2a", "pp=2 vpp=2"])
def test_layouts(assert_verified, layout, backend):
    assert_verified("llama", f"{layout} mixed_precision=bf16_mixed model.attention_backend={backend}")


def test_windows_under_cp(assert_verified):
    assert_verified("qwen2", "cp=2 mixed_precision=bf16_mixed")


@pytest.mark.parametrize("layout", ["", "tp=2 recompute=full"])
def test_fp8(assert_verified, layout):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 arithmetic")
    assert_verified("llama", f"{layout} mixed_precision={FP8}")
