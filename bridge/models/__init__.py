"""Hugging Face architectures on Megatron-Core's graphs."""
