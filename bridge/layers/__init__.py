"""What Megatron-Core leaves to Transformer Engine, on plain PyTorch."""
