"""Imported once by the fork server, so that each CPU rank starts with the slow imports done."""

from transformers import AutoConfig, AutoTokenizer, modeling_rope_utils  # noqa: F401

from bridge.runtime.megatron import import_quietly

import_quietly()
