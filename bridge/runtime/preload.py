"""Imported once by the fork server, so that each CPU rank starts with the slow imports done."""

import atexit
import gc
import importlib

from bridge.runtime.megatron import import_quietly

gc.disable()
import_quietly()
for _module in (
    "bridge.training.setup",  # only warms the cache of modules: nothing here uses it
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "transformers.models.auto.tokenization_auto",
    "transformers.utils.type_validators",
):
    importlib.import_module(_module)
gc.freeze()  # or each rank's collector would touch, and so copy, every page of the heap
gc.enable()
atexit.register(gc.unfreeze)  # Triton reports what is left uncollected
