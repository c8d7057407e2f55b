"""Pretrain Llama 3.2 1B, or with --recipe another model, from random weights.

torchrun --nproc-per-node 8 examples/recipes/llama/pretrain_llama.py --data-path corpus train.train_iters=10000
"""

from bridge.cli.main import train_script
from bridge.recipes import llama32_1b_pretrain_config

if __name__ == "__main__":
    train_script(llama32_1b_pretrain_config)
