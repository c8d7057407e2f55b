"""Fine-tune Llama 3.2 1B from Python. The options and settings of `bridge train` apply on top.

torchrun --nproc-per-node 8 examples/recipes/llama/finetune_llama.py --data-path chat.jsonl
"""

from bridge import Config
from bridge.cli.main import train_script
from bridge.recipes import llama32_1b_sft_config


def recipe() -> Config:
    config = llama32_1b_sft_config()
    config.train.num_epochs = 2
    config.optimizer.lr = 2e-5
    return config


if __name__ == "__main__":
    train_script(recipe)
