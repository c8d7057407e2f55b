"""The registry of model families."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bridge.errors import BridgeError
from bridge.models.decoder import Decoder
from bridge.models.deepseek.description import deepseek_table, describe_deepseek
from bridge.models.hf_config import HfConfig
from bridge.models.llama import describe_llama, describe_mistral
from bridge.models.llama4 import description as llama4
from bridge.models.qwen import describe_qwen2, describe_qwen3, describe_qwen3_moe, qwen3_moe_table
from bridge.models.qwen_vl import description as qwen_vl
from bridge.models.tables import decoder_table
from bridge.models.wan import description as wan
from bridge.runtime.launch import launch
from bridge.weights.table import Table


@dataclass(frozen=True)
class Family:
    architecture: str  # as `architectures` has it in config.json
    model_type: str
    describe: Callable[[HfConfig], Decoder]
    table: Callable[[Decoder], Table] = decoder_table
    provider: str = "bridge.models.provider:Provider"  # by name, so that conversion never imports Megatron-Core
    other_tables: Sequence[Callable[[Decoder], Table]] = ()  # for files that spell the same weights otherwise
    is_verified: bool = False  # or else each run first compares a small model of it with `transformers`


FAMILIES: dict[str, Family] = {}


def register_family(family: Family) -> None:
    """Make an architecture known to training, conversion and verification."""
    FAMILIES[family.architecture] = family


def find_family(hf: HfConfig) -> Family:
    for family in FAMILIES.values():
        if family.model_type == hf.model_type and family.architecture in (hf.architectures or [family.architecture]):
            return family
    raise BridgeError(
        f"The architecture {', '.join(hf.architectures or ['?'])} (model_type {hf.model_type}) is not "
        f"supported. Choose a model of {', '.join(FAMILIES)}, or add its family with `bridge.register_family`."
    )


def launch_with_families[T](job: Callable[[], T], nproc: int | None, timeout_minutes: float) -> T:
    """`launch`, with the families that this process registered known to the new ranks."""
    return launch(functools.partial(_run_knowing, dict(FAMILIES), job), nproc, timeout_minutes)


def _run_knowing[T](families: dict[str, Family], job: Callable[[], T]) -> T:
    FAMILIES.update(families)
    return job()


def _fused(table: Callable[..., Table]) -> list[Callable[[Decoder], Table]]:
    """With the experts as `transformers` holds them in memory."""
    return [functools.partial(table, experts="fused")]


_QWEN_VL = "bridge.models.qwen_vl.provider:QwenVLProvider"
_LLAMA4 = "bridge.models.llama4.provider:Llama4Provider"
_WAN = "bridge.models.wan.provider:WanProvider"
_DEEPSEEK = "bridge.models.deepseek.provider:DeepSeekProvider"
for _family in (
    Family("LlamaForCausalLM", "llama", describe_llama),
    Family("MistralForCausalLM", "mistral", describe_mistral),
    Family("Qwen2ForCausalLM", "qwen2", describe_qwen2),
    Family("Qwen3ForCausalLM", "qwen3", describe_qwen3),
    Family(
        "Qwen3MoeForCausalLM", "qwen3_moe", describe_qwen3_moe, qwen3_moe_table, other_tables=_fused(qwen3_moe_table)
    ),
    Family(
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
        qwen_vl.describe_qwen25_vl,
        qwen_vl.flat_qwen_vl_table,
        _QWEN_VL,
        [qwen_vl.qwen_vl_table],
    ),
    Family("Qwen3VLForConditionalGeneration", "qwen3_vl", qwen_vl.describe_qwen3_vl, qwen_vl.qwen_vl_table, _QWEN_VL),
    Family(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe",
        qwen_vl.describe_qwen3_vl_moe,
        qwen_vl.qwen_vl_table,
        _QWEN_VL,
        _fused(qwen_vl.qwen_vl_table),
    ),
    Family("Llama4ForCausalLM", "llama4_text", llama4.describe_llama4_text, llama4.llama4_text_table, _LLAMA4),
    Family("Llama4ForConditionalGeneration", "llama4", llama4.describe_llama4, llama4.llama4_table, _LLAMA4),
    Family(
        "DeepseekV3ForCausalLM", "deepseek_v3", describe_deepseek, deepseek_table, _DEEPSEEK, _fused(deepseek_table)
    ),
    Family("WanTransformer3DModel", "diffusers", wan.describe_wan, wan.wan_table, _WAN, [wan.gated_wan_table]),
):
    register_family(replace(_family, is_verified=True))
