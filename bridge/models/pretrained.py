"""A published or saved model: its config, its family, and where its weights come from."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bridge.errors import BridgeError
from bridge.models import hub
from bridge.models.decoder import Decoder
from bridge.models.families import Family, find_family
from bridge.models.hf_config import HfConfig
from bridge.weights.checkpoint import ASSETS, read_manifest, read_model_tensors
from bridge.weights.hf_files import WEIGHT_FILES, read_hf_files, read_json, weight_files
from bridge.weights.lazy import WINDOW_BYTES, Store, windows
from bridge.weights.megatron_files import find_iteration
from bridge.weights.table import Table


@dataclass
class Pretrained:
    config: HfConfig
    family: Family
    folder: Path | None = None  # of its config and tokenizer
    path: str | None = None  # of its weights, as the user named it
    revision: str | None = None  # the hub commit that the config came from

    @classmethod
    def open(cls, path: str | Path, edits: Mapping[str, Any] | None = None) -> "Pretrained":
        """From a hub id, a Hugging Face folder or a checkpoint of Bridge's. Fetches no weights."""
        folder, revision = Path(path).expanduser(), None
        if hub.is_hub_id(str(path)):
            folder = hub.download(str(path), hub.ASSET_PATTERNS)
            revision = folder.name
        elif not folder.is_dir():
            raise BridgeError(f"{path} is not a folder. Name a model's folder, or its id on the Hugging Face hub.")
        elif not (folder / "config.json").is_file() and (iteration := find_iteration(folder)):
            if not read_manifest(iteration):
                raise BridgeError(
                    f"{path} holds no Hugging Face config, as Bridge did not write it. Name the model that it came "
                    "from with --hf-model (export) or --hf-path (training)."
                )
            folder = iteration / ASSETS
        if not (folder / "config.json").is_file():
            raise BridgeError(f"{path} holds no config.json. Name the folder of a Hugging Face model.")
        config = HfConfig(read_json(folder / "config.json"))
        if quantisation := config.values.get("quantization_config"):
            raise BridgeError(
                f"{folder / 'config.json'} declares {quantisation.get('quant_method', 'a')} quantisation, which is not "
                "supported. Use the model's unquantised weights."
            )
        family = find_family(config)
        return cls(config.edited(edits or {}), family, folder, str(path), revision)

    @functools.cached_property
    def decoder(self) -> Decoder:
        return self.family.describe(self.config)

    @functools.cached_property
    def table(self) -> Table:
        return self.family.table(self.decoder)

    def with_weights_of(self, path: str | Path) -> "Pretrained":
        return dataclasses.replace(self, path=str(path), revision=None)

    def weights_folder(self) -> Path:
        """Downloads them if need be: safetensors if the model has them, and no other copy."""
        if self.path is None:
            raise BridgeError("This model was made from a config alone. Name its weights, or pass load_weights=False.")
        folder = Path(self.path).expanduser()
        if hub.is_hub_id(self.path):
            for pattern in WEIGHT_FILES.values():
                if weight_files(folder := hub.download(self.path, [pattern], self.revision)):
                    break
        if not folder.is_dir():
            raise BridgeError(f"{self.path} is not a folder. Name a checkpoint's or a Hugging Face model's folder.")
        return folder

    def hf_weights(self) -> Store:
        store = read_hf_files(self.weights_folder())
        for duplicate, original in self.table.duplicates.items():
            if original not in store and duplicate in store:  # some writers keep the other name of a tied pair
                store[original] = store.pop(duplicate)
            if duplicate in store and not _equal(store, duplicate, original):
                raise BridgeError(
                    f"{store[duplicate].origin} differs from {original}, though the config ties them. "
                    "Set tie_word_embeddings to false in config.json."
                )
        return store

    def weights(self) -> Store:
        """Under Megatron's keys, whichever form they are stored in, and checked against the table."""
        folder = Path(self.path or "").expanduser()
        if self.path and not weight_files(folder) and (iteration := find_iteration(folder)):
            store = read_model_tensors(iteration)
            self.table.check_megatron(store, iteration, padded=not read_manifest(iteration))
            return store
        return self.table.to_megatron(self.hf_weights(), self.path)

    def assets(self, dtype: torch.dtype | None = None) -> dict[str, bytes]:
        """The files that go with the weights. The config is rewritten only if it has changed."""
        files = hub.read_assets(self.folder) if self.folder else {}
        values = dict(self.config.values)
        for key in [key for key in ("dtype", "torch_dtype") if key in values] or ["dtype"] if dtype else []:
            values[key] = str(dtype).removeprefix("torch.")
        if values != json.loads(files.get("config.json", b"{}")):
            files["config.json"] = json.dumps(values, indent=2).encode() + b"\n"
        return files


def _equal(store: Store, first: str, second: str) -> bool:
    if store[first].shape != store[second].shape:
        return False
    for window in windows(store[first].shape, WINDOW_BYTES // 4):
        pair = torch.empty((2, *window.shape))
        store[first].read(window, pair[0])
        store[second].read(window, pair[1])
        if not torch.equal(pair[0].view(torch.int32), pair[1].view(torch.int32)):
            return False
    return True
