"""Convert a model offline, then load it on two TP ranks and save it from there.

torchrun --nproc-per-node 2 examples/convert_in_a_script.py MODEL OUTPUT
"""

import sys
from pathlib import Path

import torch.distributed as dist

from bridge import AutoBridge

model, output = sys.argv[1], Path(sys.argv[2])
auto = AutoBridge.from_hf_pretrained(model)

provider = auto.to_megatron_provider(hf_path=output / "megatron")
provider.tensor_model_parallel_size = 2
provider.finalize()
provider.initialize_model_parallel()

if dist.get_rank() == 0:  # these two build no model, and need no other rank
    AutoBridge.import_ckpt(model, output / "megatron")
    auto.export_ckpt(output / "megatron", output / "offline")
dist.barrier()

chunks = provider.provide_distributed_model(wrap_with_ddp=False)
auto.save_hf_pretrained(chunks, output / "live")
