"""One entry point from a Hugging Face model to Megatron-Core and back, under Megatron-Bridge's names."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from bridge.errors import BridgeError
from bridge.models import conversion
from bridge.models.built import Built
from bridge.models.config import ModelConfig
from bridge.models.families import FAMILIES, find_family
from bridge.models.hf_config import HfConfig
from bridge.models.pretrained import Pretrained
from bridge.runtime import world
from bridge.runtime.megatron import import_quietly
from bridge.weights.table import CARRIED_PREFIX

if TYPE_CHECKING:
    from bridge.models.provider import Provider

Chunks = Sequence[torch.nn.Module] | torch.nn.Module


class AutoBridge:
    """Methods that take or return a model are collective: every rank calls them."""

    def __init__(self, source: Pretrained, dtype: str | torch.dtype | None = None) -> None:
        self._source, self._dtype = source, conversion.parse_dtype(dtype)

    @classmethod
    def from_hf_pretrained(
        cls, path: str | Path, torch_dtype: str | torch.dtype | None = None, trust_remote_code: bool = False
    ) -> "AutoBridge":
        """From a hub id, a folder or a checkpoint of Bridge's. No code of the model's is run, trusted or not."""
        return cls(Pretrained.open(path), torch_dtype)

    @classmethod
    def from_hf_config(cls, config: Any) -> "AutoBridge":
        """From a `transformers` config, with no weights."""
        hf = HfConfig(config.to_diff_dict())
        family = find_family(hf)
        return cls(Pretrained(HfConfig(hf.values | {"architectures": [family.architecture]}), family))

    @classmethod
    def list_supported_models(cls) -> list[str]:
        return sorted(FAMILIES)

    def to_megatron_provider(self, load_weights: bool = True, hf_path: str | Path | None = None) -> "Provider":
        """Set its layout, then call `provide_distributed_model`. `hf_path` names other weights of the same model."""
        import_quietly()
        from bridge.models.provider import create_provider

        source = self._source.with_weights_of(hf_path) if hf_path else dataclasses.replace(self._source)
        dtype = self._dtype or source.config.parsed.dtype or torch.float32
        return create_provider(source, ModelConfig(load_weights=load_weights), params_dtype=dtype)

    def to_megatron_model(
        self,
        load_weights: bool = True,
        hf_path: str | Path | None = None,
        mp_overrides: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[Any]:
        """`mp_overrides` sets fields of the provider, and `options` go to `provide_distributed_model`."""
        provider = self.to_megatron_provider(load_weights, hf_path)
        for name, value in (mp_overrides or {}).items():
            setattr(provider, name, value)
        return provider.provide_distributed_model(**options)

    def load_megatron_model(self, path: str | Path, **options: Any) -> list[Any]:
        """Build the model with the weights of a Megatron checkpoint, on any layout."""
        return self.to_megatron_model(hf_path=path, **options)

    def load_hf_weights(self, model: Chunks, hf_path: str | Path | None = None) -> Chunks:
        """Overwrite a built model's weights. If it has an optimizer, call its `reload_model_params` next."""
        built = Built(model)
        source = built.source.with_weights_of(path) if (path := hf_path or self._source.path) else self._source
        weights = world.first_rank_first(source.weights)
        if unmatched := [
            key for key in weights.keys() ^ built.source.table.megatron_shapes if CARRIED_PREFIX not in key
        ]:
            raise BridgeError(
                f"Only one of {source.path} and this model has {min(unmatched)}. Build the model from it."
            )
        built.load(weights)
        return model

    def export_hf_weights(
        self, model: Chunks, cpu: bool = False, show_progress: bool = False
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each whole Hugging Face tensor, on every rank, holding one bucket at a time. Read it to its end."""
        view, tensors = Built(model).hf_weights()
        for name, tensor in tqdm(tensors, "Exporting", len(view), disable=not show_progress or dist.get_rank() > 0):
            yield name, tensor.cpu() if cpu else tensor

    def save_hf_pretrained(
        self, model: Chunks, path: str | Path, show_progress: bool = False, *, overwrite: bool = False
    ) -> None:
        """An adapter is merged in."""
        Built(model).save_hf(Path(path).expanduser(), overwrite, label="Exporting" if show_progress else None)

    def save_hf_adapter(self, model: Chunks, path: str | Path, *, overwrite: bool = False) -> None:
        """The adapter alone, for `peft`."""
        Built(model).save_adapter(Path(path).expanduser(), overwrite)

    def save_megatron_model(
        self, model: Chunks, path: str | Path, hf_tokenizer_path: str | Path | None = None, *, overwrite: bool = False
    ) -> None:
        built = Built(model)
        source = built.source
        if hf_tokenizer_path:
            source = dataclasses.replace(source, folder=Pretrained.open(hf_tokenizer_path).folder)
        built.save_megatron(Path(path).expanduser(), overwrite, source.assets(built.dtype))

    @classmethod
    def import_ckpt(
        cls,
        hf_model_id: str | Path,
        megatron_path: str | Path,
        torch_dtype: str | torch.dtype | None = None,
        overwrite: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        """As `bridge import`, in this process alone."""
        conversion.import_checkpoint(hf_model_id, megatron_path, torch_dtype, overwrite)

    def export_ckpt(
        self, megatron_path: str | Path, hf_path: str | Path, overwrite: bool = False, *, show_progress: bool = True
    ) -> None:
        """As `bridge export` with this model's config and tokenizer, in this process alone."""
        label = "Exporting" if show_progress else None
        conversion.export_checkpoint(megatron_path, hf_path, self._source, self._dtype, overwrite, label=label)
