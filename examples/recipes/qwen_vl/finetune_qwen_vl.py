"""Fine-tune Qwen3-VL 8B, or with --recipe another vision model, on chats with images or on an Energon set.

torchrun --nproc-per-node 8 examples/recipes/qwen_vl/finetune_qwen_vl.py --dataset-type energon --data-path DATA
"""

from bridge.cli.main import train_script
from bridge.recipes import qwen3_vl_8b_sft_config

if __name__ == "__main__":
    train_script(qwen3_vl_8b_sft_config)
