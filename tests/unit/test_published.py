"""Published configs, at their real sizes and with no weights allocated."""

import json

import pytest
import torch
import transformers

from bridge import recipes
from bridge.models.config import ModelConfig
from bridge.models.families import FAMILIES
from bridge.models.layout import check_model
from bridge.models.pretrained import Pretrained
from bridge.models.provider import create_provider
from bridge.runtime import cpu
from bridge.weights.live import model_shards
from tests.support import SHARED, needs_shared

SUPPORTED = [
    path.parent
    for path in sorted(SHARED.glob("published/*/config.json"))
    if json.loads(path.read_text())["architectures"][0] in FAMILIES
]


@needs_shared
@pytest.mark.parametrize("folder", SUPPORTED, ids=lambda folder: folder.name)
def test_it_builds_and_its_table_covers_it(folder, monkeypatch):
    model = Pretrained.open(folder)
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    assert model.table.hf_shapes == {name: tuple(value.shape) for name, value in reference.named_parameters()}

    provider = create_provider(model, ModelConfig())
    provider.initialize_model_parallel()
    monkeypatch.setattr(cpu, "_CPU", torch.device("meta"))
    with cpu.constructing():
        chunk = provider.provide(provider.transformer_config(), None)
    assert sum(shard.box.numel for shard in model_shards([chunk], model.table)) == reference.num_parameters()
    torch.testing.assert_close(
        provider.rotary().frequencies, type(reference.model.rotary_emb)(reference.config).inv_freq
    )

    for recipe in recipes.RECIPES.values():
        if ((layout := recipe().model).hf_path or "").endswith(f"/{folder.name}"):
            check_model(layout, model.decoder)
