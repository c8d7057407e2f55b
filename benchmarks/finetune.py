"""Fine-tuning speed and memory, beside the `transformers` Trainer at several settings.

    python benchmarks/finetune.py --data ../shared/samples/gsm8k_messages.jsonl

Each contender runs in a process of its own on the same tokens, the same batches and the same arithmetic: bf16 with
fp32 master weights, clipping, and fused AdamW. It uses the GPU if there is one.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from bridge import finetune, recipes
from bridge.runtime.device import peak_memory_gb, synchronize
from bridge.training.inputs import describe_model, open_data

ON_GPU = torch.cuda.is_available()
LR = 1e-5
# grouped/N: a step's samples are sorted by length and padded in N micro-batches. packed/N: N rows with no padding.
PEERS = (
    "grouped/1,grouped/2,packed/1+flex,grouped/1+compile"
    if ON_GPU
    else "grouped/2,grouped/4,packed/2,grouped/2+compile"
)


def prepare(args, folder):
    config = recipes.finetune(args.model)
    config.dataset.path, config.dataset.cache_dir = args.data, str(folder / "cache")
    model = describe_model(config)
    if args.random_weights:
        built = transformers.AutoModelForCausalLM.from_config(model.config.parsed, dtype=torch.bfloat16)
        built.save_pretrained(folder / "model")
    else:
        (folder / "model").symlink_to(model.weights_folder().resolve())
    samples = open_data(config, model).feed.take(args.batch * args.steps)
    rows = [{"input_ids": s.inputs.tolist(), "labels": [-100, *s.targets[:-1].tolist()]} for s in samples]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [sum(len(s.inputs) for s in samples[i : i + args.batch]) for i in range(0, len(samples), args.batch)]


def run_bridge(args, folder):
    config = recipes.finetune(str(folder / "model"), seq_length=args.row)
    config.dataset.path, config.dataset.cache_dir = str(folder / "rows.jsonl"), str(folder / "cache")
    config.dataset.shuffle, config.mixed_precision, config.checkpoint.save = False, "bf16_mixed", str(folder / "run")
    config.train.global_batch_size, config.optimizer.lr = args.batch, LR
    config.scheduler.lr_decay_style, config.scheduler.lr_warmup_iters = "constant", 0
    steps = [json.loads(line) for line in (finetune(config) / "metrics.jsonl").read_text().splitlines()]
    return [step["seconds"] for step in steps], [step["loss"] for step in steps]


def run_trainer(args, folder, variant):
    style, *options = variant.split("+")
    style, parts = style.split("/")
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    steps = [rows[start : start + args.batch] for start in range(0, len(rows), args.batch)]
    if style == "grouped":
        steps = [sorted(step, key=lambda row: len(row["input_ids"])) for step in steps]
    attention = "flex_attention" if "flex" in options else "sdpa"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "model", dtype=torch.float32, attn_implementation=attention, use_cache=False
    )
    times = []

    def pad_on_the_right(batch):  # which needs no mask under causal attention
        width = -(-max(len(row["input_ids"]) for row in batch) // 8) * 8
        return {
            key: torch.tensor([row[key] + [fill] * (width - len(row[key])) for row in batch])
            for key, fill in (("input_ids", 0), ("labels", -100))
        }

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            synchronize()
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    settings = transformers.TrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=args.batch // int(parts),
        gradient_accumulation_steps=int(parts),
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        weight_decay=0.1,
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=not ON_GPU,
        torch_compile="compile" in options,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    collate = pad_on_the_right if style == "grouped" else transformers.DataCollatorWithFlattening()
    dataset = [row for step in steps for row in step]
    trainer = transformers.Trainer(model, settings, collate, dataset, callbacks=[Clock()])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor(times, dtype=torch.float64).diff().tolist(), losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true", help="needs only the model's config and tokenizer")
    parser.add_argument("--batch", type=int, default=128 if ON_GPU else 8, help="samples in a step")
    parser.add_argument("--row", type=int, default=32768 if ON_GPU else 2048, help="tokens in Bridge's micro-batches")
    parser.add_argument("--steps", type=int, default=20 if ON_GPU else 5)
    parser.add_argument("--warmup", type=int, default=6 if ON_GPU else 2, help="steps that are not timed")
    parser.add_argument("--peers", default=PEERS)
    parser.add_argument("--contender", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        name, folder = args.contender[0], Path(args.contender[1])
        seconds, losses = run_bridge(args, folder) if name == "Bridge" else run_trainer(args, folder, name)
        (folder / "result.json").write_text(json.dumps([seconds, losses, peak_memory_gb()]))
        return
    with tempfile.TemporaryDirectory() as scratch:
        tokens, rates = prepare(args, Path(scratch)), {}
        device = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
        print(f"{args.model} on {device}, torch {torch.__version__}, {sum(tokens) // len(tokens):,} tokens a step")
        print(f"{'':<28}{'tokens/s':>10}{'peak GiB':>10}{'first loss':>12}{'last loss':>11}")
        for name in filter(None, ["Bridge", *args.peers.split(",")]):
            label = name if name == "Bridge" else f"Trainer {name}"
            done = subprocess.run([sys.executable, *sys.argv, "--contender", name, scratch], capture_output=True)
            if done.returncode:
                print(f"{label:<28}failed: {done.stderr.decode().strip().splitlines()[-1:]}", flush=True)
                continue
            seconds, losses, memory = json.loads(Path(scratch, "result.json").read_text())
            # The median leaves out a peer's late recompilations.
            timed = zip(tokens[args.warmup :], seconds[args.warmup :], strict=True)
            rates[name] = statistics.median(count / duration for count, duration in timed)
            print(f"{label:<28}{rates[name]:>10,.0f}{memory:>10.1f}{losses[0]:>12.4f}{losses[-1]:>11.4f}", flush=True)
        if (ours := rates.pop("Bridge")) and rates:
            print(f"Bridge is {ours / max(rates.values()):.2f} times as fast as the fastest.")


if __name__ == "__main__":
    main()
