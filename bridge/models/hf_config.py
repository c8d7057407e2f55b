"""A Hugging Face config: the only description of a model's shape."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from bridge.errors import BridgeError, did_you_mean


class HfConfig:
    """Answers from the file, and asks `transformers` only for what that leaves out, as its import takes seconds."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    @functools.cached_property
    def parsed(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.for_model(**copy.deepcopy(self.values))
        except Exception as error:  # its validators raise classes of their own
            raise BridgeError(f"transformers rejects the model's config: {' '.join(str(error).split())}") from None

    def get(self, name: str) -> Any:
        value = self.values.get(name)
        return getattr(self.parsed, name, None) if value is None else value

    __getitem__ = get

    def edited(self, edits: Mapping[str, Any]) -> "HfConfig":
        """With `model.hf_config.*` applied."""
        if not edits:
            return self
        known = self.parsed.to_dict() | self.values
        values, edits = copy.deepcopy(self.values), dict(edits)
        if edits.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}:
            # A file with both spellings is read by the rules of neither, so write the new one alone.
            rope = dict(self.parsed.rope_parameters)
            if "rope_scaling" in edits and edits["rope_scaling"] is None:
                rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
            changes = (edits.pop("rope_scaling", None) or {}) | (edits.pop("rope_parameters", None) or {})
            if "rope_theta" in edits:
                changes["rope_theta"] = edits.pop("rope_theta")
            _refuse_unknown(changes, [*rope, *_ROPE_KEYS], "rope_parameters.")
            rope = {"rope_type" if key == "type" else key: value for key, value in [*rope.items(), *changes.items()]}
            values = {key: values[key] for key in values if not key.startswith("rope_")} | {"rope_parameters": rope}
        _refuse_unknown(edits, list(known), "")
        if "layer_types" in values and edits.keys() & {"num_hidden_layers", "use_sliding_window", "max_window_layers"}:
            del values["layer_types"]  # derived from them
        result = HfConfig(values | edits)
        _ = result.parsed
        return result


_ROPE_KEYS = (
    *("type", "rope_type", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
)


def _refuse_unknown(edits: Mapping[str, Any], known: list[str], prefix: str) -> None:
    for key in edits.keys() - known:
        keys = [f"model.hf_config.{prefix}{name}" for name in known]
        unknown = f"model.hf_config.{prefix}{key}"
        raise BridgeError(f"{unknown} is not in this model's config. {did_you_mean(unknown, keys)}")
