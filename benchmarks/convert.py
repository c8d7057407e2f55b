"""Conversion time and memory as whole processes, beside `import torch` and `cp` with `sync`.

python benchmarks/convert.py                # Llama 3.2 1B's shape, 2.5 GB
python benchmarks/convert.py --layers 200   # ten times the size
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_1B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
# In a process of its own, so that this one stays small: a child's peak memory starts at its parent's.
MAKE_MODEL = """
import pathlib, sys, torch
from bridge.models.pretrained import Pretrained
from bridge.weights.hf_files import write_hf_files
from bridge.weights.lazy import Box, LazyTensor, Piece

noise = torch.randn(2**24).bfloat16()
fill = lambda box, out: out.copy_(noise[: box.numel].view(box.shape))
shapes = Pretrained.open(sys.argv[1]).table.hf_shapes.items()
store = {name: LazyTensor(shape, noise.dtype, name, [Piece(Box.whole(shape), fill)]) for name, shape in shapes}
write_hf_files(pathlib.Path(sys.argv[1]), store)
"""


def measure(command):
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def warm(folder):
    """Every contender starts with its input in the page cache, as far as that fits, and nothing left to write."""
    os.sync()
    subprocess.run(["cat", *(path for path in folder.rglob("*") if path.is_file())], stdout=subprocess.DEVNULL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; it needs twice the model's size")
    args = parser.parse_args()
    bridge, results = [sys.executable, "-m", "bridge"], {}
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        (model := Path(scratch, "hf")).mkdir()
        other = Path(scratch, "other")
        (model / "config.json").write_text(json.dumps(LLAMA_1B | {"num_hidden_layers": args.layers}))
        subprocess.run([sys.executable, "-c", MAKE_MODEL, model], check=True)
        print(f"{sum(path.stat().st_size for path in model.iterdir()) / 1e9:.1f} GB, median of {args.repeats}")
        rounds = {  # each command, what it reads, and what can go afterwards
            "bridge --help": ([*bridge, "--help"], None, None),
            "import torch": ([sys.executable, "-c", "import torch"], None, None),
            "cp and sync": (["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', model, other], model, other),
            "bridge import": ([*bridge, "import", "--hf-model", model, "--megatron-path", other], model, model),
            "bridge export": ([*bridge, "export", "--megatron-path", other, "--hf-path", model], other, other),
        }
        for name, (command, source, spent) in list(rounds.items()) * args.repeats:
            if source:
                warm(source)
            results.setdefault(name, []).append(measure(command))
            if spent:
                shutil.rmtree(spent)
    seconds = {name: statistics.median(run[0] for run in runs) for name, runs in results.items()}
    for name, runs in results.items():
        print(f"{name:<16}{seconds[name]:>7.2f} s{max(run[1] for run in runs):>7.2f} GiB")
    print(f"{'target':<16}{seconds['import torch'] + 4 * seconds['cp and sync']:>7.2f} s{1:>7.2f} GiB")


if __name__ == "__main__":
    main()
