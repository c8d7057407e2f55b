"""A small Wan learns moving shapes from scratch, with dense and with sparse attention, and draws its curves and frames.

    python examples/moving_shapes.py FOLDER

The pixels stand in for a VAE's latent, and one-hot words for a text encoder, so nothing is downloaded.
"""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from bridge import pretrain, recipes
from bridge.data.latents import write_latents
from bridge.models.pipeline import Pipeline
from bridge.runtime.megatron import import_quietly

COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -0.3, 1)}
MOVES = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
WORDS = [*COLOURS, "square", "disc", *MOVES]
FRAMES, SIDE, RADIUS = 8, 16, 3
PROMPTS = ["red square right", "green disc up", "blue square down"]
RUNS = {"dense": None, "sparse": 0.8}


class Pixels:
    stride = (1, 1, 1)

    def encode_texts(self, texts):
        return [4 * torch.eye(len(WORDS))[[WORDS.index(word) for word in text.split()]] for text in texts]

    def release(self):
        pass


class PixelPipeline(Pipeline):
    def codec(self):
        return Pixels()


def clip(random):
    colour, shape, move = (str(random.choice(list(words))) for words in (COLOURS, ("square", "disc"), MOVES))
    centres = SIDE // 2 + random.integers(-1, 2, size=2) + np.outer(np.arange(FRAMES) - FRAMES // 2, MOVES[move])
    offsets = np.indices((SIDE, SIDE)) + 0.5 - centres[:, :, None, None]
    inside = np.linalg.norm(offsets, np.inf if shape == "square" else 2, axis=1) <= RADIUS
    video, caption = np.where(inside, np.reshape(COLOURS[colour], (3, 1, 1, 1)), -1), f"{colour} {shape} {move}"
    return torch.from_numpy(video).float(), Pixels().encode_texts([caption])[0], caption


def make_inputs(folder):
    transformer = {"_class_name": "WanTransformer3DModel", "patch_size": [1, 2, 2], "eps": 1e-6, "freq_dim": 32}
    transformer |= {"num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 192}
    transformer |= {"in_channels": 3, "out_channels": 3, "text_dim": len(WORDS), "cross_attn_norm": True}
    transformer |= {"qk_norm": "rms_norm_across_heads"}
    for part, config in (("transformer", transformer), ("vae", {"latents_mean": [-1] * 3, "latents_std": [1] * 3})):
        (folder / "model" / part).mkdir(parents=True, exist_ok=True)
        (folder / "model" / part / "config.json").write_text(json.dumps(config))
    random = np.random.default_rng(0)
    for name, count in (("train", 2000), ("validation", 16)):
        write_latents(folder / f"{name}.parquet", (clip(random) for _ in range(count)))


def train(folder, name, steps):
    config = recipes.pretrain(str(folder / "model"), vsa_sparsity=RUNS[name])
    config.dataset.path, config.dataset.validation_path = (
        str(folder / f"{x}.parquet") for x in ("train", "validation")
    )
    config.train.train_iters, config.train.global_batch_size, config.train.micro_batch_size = steps, 4, 4
    config.train.eval_interval, config.optimizer.lr, config.optimizer.weight_decay = max(1, steps // 10), 4e-3, 0.0
    config.diffusion.flow_shift = 6.0  # so simple a picture is settled at high noise
    config.checkpoint.save, config.logger.log_interval = str(folder / name), 50
    pretrain(config)
    return config


def sample(config):
    from bridge.training.engine import provider_for
    from bridge.training.passes import Passes
    from bridge.training.videos import VideoSampler

    pipeline = Pipeline.open(config.checkpoint.save)
    pipeline = PixelPipeline(**{field.name: getattr(pipeline, field.name) for field in dataclasses.fields(pipeline)})
    config.model.load_weights = True
    provider = provider_for(config, pipeline)
    passes = Passes(config, provider, provider.provide_distributed_model(wrap_with_ddp=False))
    size = {"height": SIDE, "width": SIDE, "num_frames": FRAMES, "num_inference_steps": 20, "guidance_scale": 2.0}
    sampler = VideoSampler(
        pipeline, PROMPTS, dataclasses.replace(config.sampling, flow_shift=6.0, **size), config.rng.seed
    )
    return torch.stack([sampler.sample(passes, number) for number in range(len(PROMPTS))])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=3000)
    args = parser.parse_args()
    import_quietly()
    make_inputs(args.folder)
    figure = Figure(figsize=(13, 2.2), layout="constrained")
    curves, *sheets = figure.subplots(1, 3, width_ratios=[2, 3, 3])
    for sheet, name in zip(sheets, RUNS, strict=True):
        videos = sample(train(args.folder, name, args.steps))
        records = map(json.loads, (args.folder / name / "metrics.jsonl").read_text().splitlines())
        points = [(record["iteration"], record["loss"]) for record in records if record["split"] == "validation"]
        curves.plot(*zip(*points, strict=True), "o-", markersize=3, label=f"{name}: {points[-1][1]:.4f}")
        framed = torch.nn.functional.pad((videos.clamp(-1, 1) + 1) / 2, (0, 1, 0, 1), value=1)
        sheet.imshow(framed.permute(0, 3, 2, 4, 1).flatten(2, 3).flatten(0, 1))
        sheet.set(title=f"{name}: frames 1 to {FRAMES}", xticks=[])
        sheet.set_yticks([SIDE // 2 + (SIDE + 1) * row for row in range(3)], [p.replace(" ", "\n") for p in PROMPTS])
    curves.set(xlabel="Step", ylabel="Validation loss", yscale="log")
    curves.legend()
    figure.savefig(args.folder / "moving_shapes.png", dpi=100)


if __name__ == "__main__":
    main()
