"""The config of a `diffusers` transformer, answering to the names that `transformers` has for the same sizes."""

import types
from typing import Any

from bridge.errors import BridgeError
from bridge.models.hf_config import HfConfig

_SYNONYMS = {
    "num_hidden_layers": "num_layers",
    "num_key_value_heads": "num_attention_heads",
    "head_dim": "attention_head_dim",
    "intermediate_size": "ffn_dim",
    "rms_norm_eps": "eps",
}
_SIZES = ("num_layers", "num_attention_heads", "attention_head_dim", "ffn_dim", "in_channels", "text_dim", "freq_dim")


class DiffusersConfig(HfConfig):
    """`diffusers` writes every value, so it is never asked for one."""

    @property
    def model_type(self) -> str:
        return "diffusers"

    @property
    def architectures(self) -> list[str]:
        return [str(self.values.get("_class_name"))]

    @property
    def parsed(self) -> Any:
        return types.SimpleNamespace(dtype=None, to_dict=lambda: dict(self.values))

    def __getitem__(self, name: str) -> Any:
        if name == "hidden_size":
            return self["num_attention_heads"] * self["attention_head_dim"]
        return self.values.get(_SYNONYMS.get(name, name))

    def check_sizes(self) -> None:
        patch = self["patch_size"] if isinstance(self["patch_size"], list) and len(self["patch_size"]) == 3 else [0]
        for name, sizes in ({name: [self[name]] for name in _SIZES} | {"patch_size": patch}).items():
            if not all(type(size) is int and size > 0 for size in sizes):
                raise BridgeError(f"The transformer's config.json has {name}={self[name]!r}, which is no valid size.")

    def stored_as(self, dtype: str | None) -> dict[str, Any]:
        return self.values
