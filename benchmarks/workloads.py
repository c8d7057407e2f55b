"""What is measured: each row's model, its batches, its peers and its targets."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any

Values = dict[str, Any]
IMAGE_TOKEN, PAD_TOKEN = 1, 0


@dataclass(frozen=True)
class Workload:
    """Contenders are spelt as `benchmarks.contenders` explains."""

    title: str
    config: Values
    data: str  # chats, rows (one document each), packed (rows full of chats), images or clips
    length: int  # the most tokens in a sample
    batch: int  # samples in a step
    micro: int  # Bridge's train.micro_batch_size
    targets: dict[str, dict[str, float]]  # for each of Bridge's variants, by the names of `report.FIGURES`
    peers: str
    other_peers: str = ""  # that only `--peers all` runs
    lora: bool = False
    grid: tuple[int, ...] = ()  # of an image or a clip, in patches
    recomputes: bool = False
    steps: int = 4
    warmup: int = 1
    lr: float = 1e-5
    overrides: list[str] = field(default_factory=list)  # of Bridge's config
    chat_file: str | None = None
    is_tiny: bool = False


def _decoder(kind: str, layers: int, hidden: int, inner: int, heads: tuple[int, int, int], **rest: Any) -> Values:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner, "vocab_size": 151936}
    sizes |= dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": kind, "max_position_embeddings": 8192, "use_cache": False} | sizes | rest


def _experts(count: int, chosen: int, size: int) -> Values:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": size, "norm_topk_prob": True}


def _vision(text: Values, depth: int, width: int, heads: int) -> Values:
    third = text["head_dim"] * 5 // 32
    sections = [text["head_dim"] // 2 - 2 * third, third, third]
    text = text | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections}}
    tower = {"depth": depth, "hidden_size": width, "intermediate_size": 4 * width, "num_heads": heads}
    taps = sorted({max(0, depth * quarter // 4 - 1) for quarter in (1, 2, 3)})
    tower |= {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": taps}
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": tower, "tie_word_embeddings": True}
    return config | {"image_token_id": IMAGE_TOKEN, "video_token_id": 2}


def _wan(layers: int, heads: int, head_size: int, inner: int, text: int) -> Values:
    sizes = {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": head_size, "ffn_dim": inner}
    sizes |= {"text_dim": text, "in_channels": 16, "out_channels": 16, "freq_dim": 256, "patch_size": [1, 2, 2]}
    fixed = {"qk_norm": "rms_norm_across_heads", "cross_attn_norm": True, "eps": 1e-6, "rope_max_seq_len": 1024}
    return {"_class_name": "WanTransformer3DModel"} | sizes | fixed


SMOLLM2_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2 = _decoder("llama", 30, 576, 1536, (9, 3, 64), vocab_size=49152, tie_word_embeddings=True)
_QWEN3_8B = _decoder("qwen3", 36, 4096, 12288, (32, 8, 128))
_LLAMA31_8B = _decoder("llama", 32, 4096, 14336, (32, 8, 128), vocab_size=128256)
_FULL_ROWS = {"bridge": {"speed": 1.4, "gemm": 0.65}}
_MID_SIZE = {"bridge": {"speed": 1.3}}

CPU_ROWS = {
    "chat": Workload(
        "SmolLM2-135M, chats",
        SMOLLM2,
        *("chats", 2048, 8, 1),
        {"bridge": {"speed": 2}},
        peers="grouped/4",
        other_peers="grouped/4+compile grouped/2 grouped/8 packed/2",
    ),
    "rows-512": Workload(
        "SmolLM2-135M, rows of 512",
        SMOLLM2,
        *("rows", 512, 4, 4),
        _FULL_ROWS,
        peers="grouped/2",
        other_peers="grouped/2+compile grouped/1 grouped/4",
    ),
    "rows-2048": Workload(
        "SmolLM2-135M, rows of 2,048",
        SMOLLM2,
        *("rows", 2048, 1, 1),
        _FULL_ROWS,
        peers="grouped/1",
        other_peers="grouped/1+compile",
    ),
    "chat-lora": Workload(
        "SmolLM2-135M, LoRA on chats",
        SMOLLM2,
        *("chats", 2048, 8, 1),
        {"bridge": {"speed": 2, "memory": 0.6}},
        peers="grouped/4",
        other_peers="grouped/4+compile grouped/2 grouped/8",
        lora=True,
        lr=1e-4,
    ),
    "mid-experts": Workload(
        "Qwen3-MoE at mid size",
        _decoder("qwen3_moe", 4, 512, 1536, (8, 2, 64), vocab_size=16384, **_experts(32, 4, 256)),
        *("rows", 512, 4, 4),
        _MID_SIZE,
        peers="loop/1 loop/1+bf16",
        other_peers="loop/1+compile loop/2 loop/1+eager",
        steps=8,
    ),
    "mid-vision": Workload(
        "Qwen3-VL at mid size",
        _vision(_decoder("qwen3_vl_text", 6, 512, 1536, (8, 4, 64), vocab_size=16384), 6, 256, 4),
        *("images", 384, 4, 4),
        _MID_SIZE,
        peers="loop/1 loop/1+bf16",
        other_peers="loop/1+compile loop/2",
        grid=(1, 24, 24),
        steps=8,
    ),
    "mid-wan": Workload(
        "Wan at mid size, 1,024 tokens",
        _wan(6, 4, 128, 2048, 1024),
        *("clips", 1024, 2, 2),
        _MID_SIZE,
        peers="loop/1 loop/1+bf16",
        other_peers="loop/1+compile loop/2",
        grid=(4, 16, 16),
        steps=8,
    ),
}

_ON_GPU: Values = {"steps": 9, "warmup": 4}
GPU_ROWS = {
    "qwen-lora": Workload(
        "Qwen3-8B, LoRA, packed rows of 2,048",
        _QWEN3_8B,
        *("packed", 2048, 8, 2),
        {"bridge": {"tokens": 17000, "speed": 1.5}},
        peers="loop/4+flex loop/4+compile loop/4+flex+compile",
        other_peers="loop/4 loop/8+flex",
        lora=True,
        lr=1e-4,
        **_ON_GPU,
    ),
    "llama-lora": Workload(
        "Llama 3.1 8B, LoRA, rows of 4,096",
        _LLAMA31_8B,
        *("rows", 4096, 4, 1),
        {"bridge": {"tokens": 17000}, "bridge+fp8": {"tokens": 25000}},
        peers="loop/4 loop/4+compile",
        lora=True,
        lr=1e-4,
        **_ON_GPU,
    ),
    "pretrain": Workload(
        "8 layers of Qwen3-8B, rows of 4,096",
        _QWEN3_8B | {"num_hidden_layers": 8},
        *("rows", 4096, 16, 2),
        {"bridge": {"tflops": 580}, "bridge+fp8": {"tflops": 800}},
        peers="loop/16 loop/16+bf16 loop/16+compile",
        **_ON_GPU,
    ),
    "experts": Workload(
        "4 layers of Qwen3-30B-A3B, rows of 4,096",
        _decoder("qwen3_moe", 4, 2048, 6144, (32, 4, 128), **_experts(128, 8, 768)),
        *("rows", 4096, 16, 2),
        {"bridge": {"tflops": 350}},
        peers="loop/16 loop/8+bf16 loop/8+compile",
        **_ON_GPU,
    ),
    "vision": Workload(
        "Qwen3-VL-2B, an image in each 1,024 tokens",
        _vision(_decoder("qwen3_vl_text", 28, 2048, 6144, (16, 8, 128)), 24, 1024, 16),
        *("images", 1024, 16, 8),
        {"bridge": {"speed": 2}},
        peers="loop/4 loop/2+bf16 loop/4+compile",
        grid=(1, 48, 48),
        **_ON_GPU,
    ),
    "wan": Workload(
        "Wan2.1-1.3B, 23,296 tokens, recomputed",
        _wan(30, 12, 128, 8960, 4096),
        *("clips", 23296, 1, 1),
        {"bridge": {"speed": 1.2}, "bridge+vsa": {"speed": 2}},
        peers="loop/1 loop/1+bf16 loop/1+compile",
        grid=(16, 28, 52),
        recomputes=True,
        **_ON_GPU,
    ),
}


def tiny(work: Workload) -> Workload:
    """For rehearsals. At this learning rate the loss moves, so that a wrong update shows."""
    text = _decoder(work.config.get("model_type", ""), 2, 64, 96, (4, 2, 16), vocab_size=512, initializer_range=0.1)
    if work.data == "clips":
        config, grid = _wan(2, 2, 16, 96, 32), (4, 4, 8)
    elif work.data == "images":
        config, grid = _vision(text | {"model_type": "qwen3_vl_text"}, 2, 32, 2), (1, 4, 6)
    else:
        config, grid = work.config | text | (_experts(4, 2, 32) if "num_experts" in work.config else {}), ()
    # FlexAttention has no backward pass on CPU.
    peers = " ".join(dict.fromkeys(work.peers.replace("+flex", "").split()))
    sizes: Values = {"length": 128 if work.data == "clips" else 32, "steps": 3, "warmup": 1, "lr": 2e-3}
    return dataclasses.replace(work, config=config, grid=grid, peers=peers, is_tiny=True, **sizes)


def contenders_of(work: Workload, peers: list[str] | None) -> list[str]:
    names = {None: work.peers, "all": f"{work.peers} {work.other_peers}", "none": ""}
    return [*work.targets, *itertools.chain(*(names.get(name, name).split() for name in peers or [None]))]
