"""A published or saved model: its config, its family, and where its weights come from."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from bridge.errors import BridgeError
from bridge.models import hub
from bridge.models.decoder import Decoder
from bridge.models.families import Family, find_family
from bridge.models.hf_config import HfConfig
from bridge.weights import checkpoint
from bridge.weights.adapter import Adapter, LoraSettings
from bridge.weights.hf_files import WEIGHT_FILES, read_hf_files, read_json, weight_files
from bridge.weights.lazy import Shape, Store, are_equal
from bridge.weights.megatron_files import find_iteration
from bridge.weights.quantised import dequantised
from bridge.weights.table import CARRIED_PREFIX, Table


@dataclass
class Pretrained:
    config: HfConfig
    family: Family
    folder: Path | None = None  # of its config and tokenizer
    path: str | None = None  # of its weights, as the user named it
    revision: str | None = None  # the hub commit that the config came from
    edits: frozenset[str] = frozenset()  # the keys of the config that the user has set
    base: str | None = None  # where a LoRA checkpoint's base is, if not where it says
    # What opening its weights has shown: which of the family's tables they follow, and what else to carry along.
    spelling: int = 0
    kept: dict[str, Shape] = field(default_factory=dict)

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
            if not checkpoint.read_manifest(iteration):
                raise BridgeError(
                    f"{path} holds no Hugging Face config, as Bridge did not write it. Name the model that it came "
                    "from with --hf-model (export) or --hf-path (training)."
                )
            folder = iteration / checkpoint.ASSETS
        if not (folder / "config.json").is_file():
            raise BridgeError(f"{path} holds no config.json. Name the folder of a Hugging Face model.")
        config = HfConfig(read_json(folder / "config.json"))
        return cls(config, find_family(config), folder, str(path), revision).edited(edits or {})

    def edited(self, edits: Mapping[str, Any]) -> "Pretrained":
        if not edits:
            return self
        return dataclasses.replace(self, config=self.config.edited(edits), edits=self.edits | edits.keys())

    def with_weights_of(self, path: str | Path) -> "Pretrained":
        return dataclasses.replace(self, path=str(path), revision=None)

    @functools.cached_property
    def decoder(self) -> Decoder:
        self.config.check_sizes()
        return self.family.describe(self.config)

    @functools.cached_property
    def table(self) -> Table:
        return self._table(self.spelling).carrying(self.kept)

    def _table(self, spelling: int) -> Table:
        return [self.family.table, *self.family.other_tables][spelling](self.decoder)

    def _adopt(self, spelling: int, shapes: Mapping[str, Shape]) -> None:
        kept = {name: shape for name, shape in shapes.items() if self.table.is_kept(name)}
        if (spelling, kept) != (self.spelling, self.kept):
            self.spelling, self.kept = spelling, kept
            vars(self).pop("table", None)

    def weights_folder(self) -> Path:
        """Downloads them if need be: safetensors if the model has them, and no other copy."""
        if self.path is None:
            raise BridgeError("This model was made from a config alone. Name its weights, or pass load_weights=False.")
        folder = Path(self.path).expanduser()
        if hub.is_hub_id(self.path):
            for pattern in WEIGHT_FILES.values():
                if weight_files(folder := hub.download(self.path, [pattern, "config.json"], self.revision)):
                    break
        if not folder.is_dir():
            raise BridgeError(f"{self.path} is not a folder. Name a checkpoint's or a Hugging Face model's folder.")
        return folder

    def hf_weights(self) -> Store:
        own = self._own_config(folder := self.weights_folder())
        quantisation = own.values.get("quantization_config") or {}
        block = quantisation.get("quant_method") == "fp8" and quantisation.get("weight_block_size")
        if quantisation and not block:
            raise BridgeError(
                f"{folder / 'config.json'} declares {quantisation.get('quant_method', 'a')} quantisation, and only "
                "block-scaled FP8 is supported. Use the model's unquantised weights."
            )
        store = dequantised(read_hf_files(folder), block) if block else read_hf_files(folder)
        self.recognise(store)
        for duplicate, original in self.table.duplicates.items():
            if original not in store and duplicate in store:  # some writers keep the other name of a tied pair
                store[original] = store.pop(duplicate)
            if duplicate in store and not are_equal(store[duplicate], store[original]):
                raise BridgeError(
                    f"{store[duplicate].origin} differs from {original}, though the config ties them. "
                    "Set tie_word_embeddings to false in config.json."
                )
        return store

    def recognise(self, hf: Store) -> None:
        """Take the table that fits these tensors best, judging by all of their names and shapes together."""
        spelling = self.spelling
        if self.family.other_tables and self.table.mismatches(hf):
            spelling = min(range(1 + len(self.family.other_tables)), key=lambda each: self._table(each).mismatches(hf))
        self._adopt(spelling, {name: tensor.shape for name, tensor in hf.items()})

    def _own_config(self, folder: Path) -> HfConfig:
        """The config that lies with the weights. They are refused if it describes another function than this one."""
        if not (path := folder / "config.json").is_file():
            return self.config
        if (own := HfConfig(read_json(path))).values != self.config.values and folder != self.folder:
            edited = {"rope_parameters" if key.startswith("rope_") else key for key in self.edits}
            if differing := [text for key, text in self.config.differences(own) if key not in edited]:
                raise BridgeError(
                    f"The weights of {self.path} were made under another config: {'; '.join(differing[:5])}. Name them "
                    "as the model itself, or set the values that you mean with model.hf_config.*."
                )
        return own

    def iteration(self) -> Path | None:
        """The checkpoint that holds its weights, unless Hugging Face files do."""
        folder = Path(self.path or "").expanduser()
        return find_iteration(folder) if self.path and not weight_files(folder) else None

    def weights(self) -> Store:
        """Under Megatron's keys, whichever form they are stored in, and checked against the table."""
        if not (iteration := self.iteration()):
            hf = self.hf_weights()
            return self.table.to_megatron(hf, self.path)
        self._own_config(iteration / checkpoint.ASSETS)
        if saved := checkpoint.read_manifest(iteration).get("adapter"):
            base = self.base_weights(saved, self.base or saved["base"])
            adapter, factors = self.read_adapter(iteration)
            return adapter.merged(base, factors)
        return self.checkpoint_weights(iteration, checkpoint.read_model_tensors(iteration))

    def checkpoint_weights(self, iteration: Path, store: Store) -> Store:
        manifest = checkpoint.read_manifest(iteration)
        carried = {key.removeprefix(CARRIED_PREFIX): store[key].shape for key in store if CARRIED_PREFIX in key}
        self._adopt(manifest.get("hf_spelling", self.spelling), carried)
        self.table.check_megatron(store, iteration, padded=not manifest)
        if not manifest:
            checkpoint.check_padding(iteration, store, self.table)
        return store

    def base_weights(self, saved: Mapping[str, Any], path: str) -> Store:
        """The frozen weights of a LoRA checkpoint, which holds only a reference to them."""
        try:
            weights = (base := dataclasses.replace(self.with_weights_of(path), base=None)).weights()
        except BridgeError as error:
            raise BridgeError(f"A LoRA checkpoint needs its base (--hf-model, or --hf-path): {error}") from None
        self._adopt(base.spelling, base.kept)
        if checkpoint.digest(weights, self.table) != saved["base_digest"]:
            raise BridgeError(f"{path} does not hold the weights that this adapter was trained on, {saved['base']}'s.")
        return weights

    def read_adapter(self, iteration: Path) -> tuple[Adapter, Store]:
        saved, factors = checkpoint.read_manifest(iteration)["adapter"], checkpoint.read_model_tensors(iteration)
        adapter = Adapter(self.table, saved["pairs"], LoraSettings(**saved["settings"]))
        adapter.table.check_megatron(factors, iteration)
        return adapter, factors

    def reference(self) -> str | None:
        """A name for its weights that holds from any working folder."""
        if self.path is None or hub.is_hub_id(self.path):
            return self.path
        return str((self.iteration() or Path(self.path).expanduser()).absolute())

    def assets(self, dtype: torch.dtype | None = None) -> dict[str, bytes]:
        """The files that go with the weights. The config is rewritten only if it has changed."""
        files = hub.read_assets(self.folder) if self.folder else {}
        values = self.config.stored_as(str(dtype).removeprefix("torch.") if dtype else None)
        if values != json.loads(files.get("config.json", b"{}")):
            files["config.json"] = json.dumps(values, indent=2).encode() + b"\n"
        return files
