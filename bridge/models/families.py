"""The registry of model families."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from bridge.errors import BridgeError
from bridge.models.decoder import Decoder, decoder_table
from bridge.models.hf_config import HfConfig
from bridge.models.llama import describe_llama, describe_mistral
from bridge.models.qwen import describe_qwen2, describe_qwen3
from bridge.runtime.launch import launch
from bridge.weights.table import Table


@dataclass(frozen=True)
class Family:
    architecture: str  # as `architectures` has it in config.json
    model_type: str
    describe: Callable[[HfConfig], Decoder]
    table: Callable[[Decoder], Table] = decoder_table
    provider: str = "bridge.models.provider:Provider"  # by name, so that conversion never imports Megatron-Core


FAMILIES: dict[str, Family] = {}


def register_family(family: Family) -> None:
    """Make an architecture known to training, conversion and verification."""
    FAMILIES[family.architecture] = family


def find_family(hf: HfConfig) -> Family:
    architectures = hf.values.get("architectures")
    for family in FAMILIES.values():
        if family.model_type == hf.values.get("model_type") and family.architecture in (
            architectures or [family.architecture]
        ):
            return family
    raise BridgeError(
        f"The architecture {', '.join(architectures or ['?'])} (model_type {hf.values.get('model_type')}) is not "
        f"supported. Choose a model of {', '.join(FAMILIES)}, or add its family with `bridge.register_family`."
    )


def launch_with_families[T](job: Callable[[], T], nproc: int | None, timeout_minutes: float) -> T:
    """`launch`, with the families that this process registered known to the new ranks."""
    return launch(functools.partial(_run_knowing, dict(FAMILIES), job), nproc, timeout_minutes)


def _run_knowing[T](families: dict[str, Family], job: Callable[[], T]) -> T:
    FAMILIES.update(families)
    return job()


register_family(Family("LlamaForCausalLM", "llama", describe_llama))
register_family(Family("MistralForCausalLM", "mistral", describe_mistral))
register_family(Family("Qwen2ForCausalLM", "qwen2", describe_qwen2))
register_family(Family("Qwen3ForCausalLM", "qwen3", describe_qwen3))
