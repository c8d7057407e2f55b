"""LoRA's settings, and applying them. Importing this loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bridge.errors import BridgeError, require_at_least
from bridge.section import Section

if TYPE_CHECKING:
    from bridge.weights.adapter import Adapter
    from bridge.weights.lazy import Store
    from bridge.weights.table import Table


@dataclass(slots=True)
class LoRA(Section):
    """The `peft` section. Called on a model's chunks, before DDP wraps them, it freezes them and adds the adapter."""

    dim: int = 16
    alpha: float = 32
    dropout: float = 0.0
    target_modules: list[str] | None = None  # by default, every linear of the language model's layers
    pretrained_adapter: str | None = None  # a `peft` adapter to start from, with its own rank, alpha and targets

    def check(self) -> None:
        require_at_least(1, {"peft.dim": self.dim})
        if not (self.alpha > 0 and 0 <= self.dropout < 1):
            raise BridgeError("peft.alpha must be above 0, and peft.dropout at least 0 and below 1.")

    def plan(self, table: "Table", seed: int = 1234) -> tuple["Adapter", "Store"]:
        """The adapter for a model, and its starting values."""
        from bridge.models.hub import download, is_hub_id
        from bridge.weights import peft_files
        from bridge.weights.adapter import Adapter, LoraSettings, select

        self.check()
        if not (path := self.pretrained_adapter):
            settings = LoraSettings(self.dim, int(self.alpha) if self.alpha % 1 == 0 else self.alpha, self.dropout)
            adapter = Adapter(table, select(table, self.target_modules), settings)
            return adapter, adapter.initial_factors(seed)
        folder = download(path, ["adapter_*"]) if is_hub_id(path) else Path(path).expanduser()
        if not (folder / peft_files.CONFIG).is_file():
            raise BridgeError(f"{path} holds no {peft_files.CONFIG}. Name the folder of a `peft` adapter.")
        adapter, factors = peft_files.read_adapter(folder, table, self.dropout)
        theirs = {"dim": adapter.settings.r, "alpha": adapter.settings.lora_alpha}
        differing = [key for key, value in theirs.items() if getattr(self, key) not in (value, getattr(LoRA(), key))]
        if self.target_modules is not None and set(select(table, self.target_modules)) != adapter.pairs.keys():
            differing.append("target_modules")
        for key in differing:
            own = f", {theirs[key]}" if key in theirs else ""
            raise BridgeError(f"peft.{key} is not that of the adapter in {path}{own}. Leave it unset.")
        return adapter, factors

    def __call__(self, chunks: Sequence[Any]) -> Sequence[Any]:
        from bridge.models.built import Built
        from bridge.peft.factors import attach

        attach(chunks, *self.plan(Built(chunks).source.table))
        return chunks
