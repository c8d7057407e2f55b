"""Importing Megatron-Core without its notices about optional NVIDIA packages."""

import gc
import importlib
import logging
import warnings

import torch

_MODULES = (
    "megatron.core",
    "megatron.core.models.gpt",
    "megatron.core.optimizer",
    "megatron.core.pipeline_parallel",
    "megatron.core.models.mimo",
)


def import_quietly() -> None:
    unpickle_storage = torch.storage._load_from_bytes
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        was_collecting = gc.isenabled()
        gc.disable()  # it would pass over the growing heap again and again, for a fifth of the time
        try:
            for module in _MODULES:
                importlib.import_module(module)
        finally:
            logging.disable(logging.NOTSET)
            if was_collecting:
                gc.enable()
            # Megatron-Core swaps in one under which torch 2.16 cannot unpickle any tensor, the user's included.
            torch.storage._load_from_bytes = unpickle_storage
