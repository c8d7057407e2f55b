"""Train Hugging Face models on Megatron-Core."""
