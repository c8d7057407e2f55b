"""A training step's time and memory for a vision model, experts and LoRA, beside `transformers` and `peft`.

    python benchmarks/step.py vision experts lora

Each contender runs in a process of its own, on the same random weights and the same full rows, with clipping and fused
AdamW. The peers hold their weights in bf16 alone, which is less work than Bridge's fp32 gradients and master weights.
On a GPU the shapes are published ones; on CPU they are shrunk.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time

import numpy as np
import torch
import transformers

from bridge import recipes
from bridge.data.sample import Sample, Visual
from bridge.models.families import find_family
from bridge.models.hf_config import HfConfig
from bridge.models.pretrained import Pretrained
from bridge.runtime.device import current_device, peak_memory_gb, synchronize
from bridge.runtime.megatron import import_quietly
from bridge.weights.initial import initial_weights
from bridge.weights.lazy import Box

ON_GPU = torch.cuda.is_available()
SEED, LR, WARMUP, STEPS = 1234, 1e-5, 3 if ON_GPU else 1, 8 if ON_GPU else 4
PEERS = {"vision": ["sdpa"], "experts": ["grouped_mm"] if ON_GPU else ["grouped_mm", "eager"], "lora": ["sdpa"]}


def decoder(layers, hidden, inner, heads, kv_heads, **rest):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128 if ON_GPU else 64}
    return sizes | {"vocab_size": 151936 if ON_GPU else 16384, "use_cache": False} | rest


def workload(name):
    """The config, a sample's length, the samples in a micro-batch and in a step, and an image's side in patches."""
    if name == "lora":  # Qwen3-8B
        text = decoder(36, 4096, 12288, 32, 8) if ON_GPU else decoder(8, 768, 2048, 12, 4)
        return {"model_type": "qwen3", **text}, *((2048, 1, 4, 0) if ON_GPU else (512, 2, 2, 0))
    if name == "experts":  # four layers of Qwen3-30B-A3B
        text = decoder(4, 2048, 6144, 32, 4) if ON_GPU else decoder(4, 512, 1536, 8, 2)
        count, top, size = (128, 8, 768) if ON_GPU else (32, 4, 256)
        text |= {
            "num_experts": count,
            "num_experts_per_tok": top,
            "moe_intermediate_size": size,
            "norm_topk_prob": True,
        }
        return {"model_type": "qwen3_moe", **text}, *((4096, 2, 8, 0) if ON_GPU else (512, 4, 4, 0))
    text = decoder(28, 2048, 6144, 16, 8) if ON_GPU else decoder(6, 512, 1536, 8, 4)  # Qwen3-VL-2B
    sections = [24, 20, 20] if ON_GPU else [12, 10, 10]
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections}
    depth, width, heads = (24, 1024, 16) if ON_GPU else (6, 256, 4)
    tower = {"depth": depth, "hidden_size": width, "intermediate_size": 4 * width, "num_heads": heads}
    tower |= {
        "out_hidden_size": text["hidden_size"],
        "deepstack_visual_indexes": [depth * i // 4 - 1 for i in (1, 2, 3)],
    }
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": tower, "tie_word_embeddings": True}
    return config | {"image_token_id": 1, "video_token_id": 2}, *((1024, 8, 16, 48) if ON_GPU else (384, 4, 4, 24))


def samples_of(model, length, count, side):
    """Random text. With an image, that comes first, and only the text after it is supervised."""
    random, samples = np.random.default_rng(SEED), []
    for _ in range(count):
        ids, visuals = random.integers(3, model.config["vocab_size"], size=length), []
        if side:
            ids[1 : 1 + side**2 // 4] = 1
            pixels = torch.from_numpy(random.standard_normal((side**2, 1536), dtype=np.float32)).bfloat16()
            visuals.append(Visual((1, side, side), functools.partial(torch.clone, pixels)))
        samples.append(Sample.from_labels(ids, np.where(ids == 1, -100, ids), "random", visuals))
    return samples


def bridge_step(name, model, samples, micro):
    import_quietly()
    from bridge.training.engine import Engine, provider_for

    config = (recipes.lora if name == "lora" else recipes.finetune)(load_weights=False)
    config.mixed_precision, config.optimizer.weight_decay = "bf16_mixed", 0.0
    config.model.moe_aux_loss_coeff, config.model.seq_length = 0.0, len(samples[0].inputs)
    config.dataset.enable_in_batch_packing, config.train.micro_batch_size = False, micro
    provider, adapter = provider_for(config, model), config.peft and config.peft.plan(model.table)
    engine = Engine(config, provider, provider.starting_weights(), adapter=adapter)
    return lambda: engine.train_step(1, engine.prepare(samples), LR).loss


def peer_step(name, model, samples, micro, variant):
    device, options = current_device(), {"experts_implementation": variant} if name == "experts" else {}
    with device:
        peer = getattr(transformers, model.family.architecture)._from_config(
            model.config.parsed, dtype=torch.bfloat16, **options
        )
    weights = initial_weights(model.table.hf_shapes, SEED, model.config["initializer_range"])
    for key, parameter in peer.named_parameters():
        weights[key].read(Box.whole(parameter.shape), parameter.data)
    if name == "lora":
        import peft

        settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        peer = peft.get_peft_model(peer, settings, autocast_adapter_dtype=False)
    trained = [parameter for parameter in peer.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, (0.9, 0.95), weight_decay=0, fused=True)
    batches = []
    for start in range(0, len(samples), micro):
        ids = np.stack([sample.inputs for sample in samples[start : start + micro]])
        batch = {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(np.where(ids == 1, -100, ids))}
        if vision := model.decoder.vision:
            batch |= vision.hf_inputs(ids, [sample.visuals[0] for sample in samples[start : start + micro]])
            batch["mm_token_type_ids"] = batch["mm_token_type_ids"][0]
        batches.append(batch)

    def step():
        total = 0
        for batch in batches:
            loss = peer(**{key: value.to(device) for key, value in batch.items()}).loss / len(batches)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return step


def measure(name, contender):
    values, length, micro, count, side = workload(name)
    config = HfConfig(values)
    model = Pretrained(config, find_family(config), spelling=int(name == "experts"))  # named as in memory
    arguments = (name, model, samples_of(model, length, count, side), micro)
    step = bridge_step(*arguments) if contender == "Bridge" else peer_step(*arguments, contender)
    seconds, losses = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(step())
        synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARMUP:]), length * count, peak_memory_gb(), losses[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=list(PEERS))
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        print(json.dumps(measure(args.workloads[0], args.contender)))
        return
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, torch {torch.__version__}")
    print(f"{'':<32}{'step s':>8}{'tokens/s':>10}{'peak GiB':>10}{'first loss':>12}")
    for name in args.workloads:
        for contender in ["Bridge", *PEERS[name]]:
            label = contender if contender == "Bridge" else "peft" if name == "lora" else f"transformers {contender}"
            done = subprocess.run([sys.executable, __file__, name, "--contender", contender], capture_output=True)
            if done.returncode:
                print(f"{name:<8}{label:<24}failed: {done.stderr.decode()[-1500:]}", flush=True)
                continue
            seconds, tokens, memory, loss = json.loads(done.stdout.splitlines()[-1])
            print(
                f"{name:<8}{label:<24}{seconds:>8.3f}{tokens / seconds:>10,.0f}{memory:>10.1f}{loss:>12.4f}", flush=True
            )


if __name__ == "__main__":
    main()
