"""Train in a loop of your own, and stream each update into an inference engine, as reinforcement learning does.

A `transformers` model stands in for the engine.

torchrun --nproc-per-node 2 examples/stream_weights.py MODEL
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from bridge import AutoBridge

auto = AutoBridge.from_hf_pretrained(sys.argv[1], torch_dtype=torch.float32)
provider = auto.to_megatron_provider()
provider.tensor_model_parallel_size = 2
provider.sequence_parallel = False  # its norms' gradients need Megatron-Core's `finalize_model_grads`
(policy,) = provider.provide_distributed_model(wrap_with_ddp=False)

device = next(policy.parameters()).device
engine = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).to(device)
optimizer = torch.optim.SGD(policy.decoder.layers[-1].mlp.parameters(), lr=0.1)
tokens = torch.arange(10, 26, device=device)[None]

for step in range(3):
    policy.zero_grad()
    policy(tokens, None, None, labels=tokens + 1).mean().backward()
    optimizer.step()

    with torch.no_grad():
        for name, tensor in auto.export_hf_weights([policy]):
            engine.get_parameter(name).copy_(tensor)
        logits = policy(tokens, None, None, runtime_gather_output=True)[..., : engine.config.vocab_size]
        torch.testing.assert_close(engine(tokens).logits, logits, rtol=1e-3, atol=1e-3)
    print(f"Step {step + 1}: the engine has the policy's weights.")
