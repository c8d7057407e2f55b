"""`bridge import` and `bridge export`."""

import argparse
from typing import Any


def add_commands(commands: Any) -> None:
    importer = commands.add_parser("import", help="convert a Hugging Face model to a Megatron checkpoint")
    importer.add_argument("--hf-model", required=True, help="a hub id or a folder")
    importer.add_argument("--megatron-path", required=True, help="the folder to write")
    importer.set_defaults(run=_import)

    exporter = commands.add_parser("export", help="convert a Megatron checkpoint to a Hugging Face model")
    exporter.add_argument("--megatron-path", required=True, help="a run's folder, or one iteration of it")
    exporter.add_argument("--hf-path", required=True, help="the folder to write")
    exporter.add_argument("--hf-model", help="the config for another trainer's checkpoint, or a LoRA run's base")
    exporter.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter for peft, not merged")
    exporter.add_argument("--ema", action="store_true", help="write the moving average of the weights")
    exporter.set_defaults(run=_export)

    for parser in (importer, exporter):
        parser.add_argument("--torch-dtype", help="float32, bfloat16 or float16; dtypes are kept by default")
        parser.add_argument("--overwrite", action="store_true", help="replace a model that is in the output folder")


def _import(args: argparse.Namespace) -> None:
    from bridge.models.conversion import import_checkpoint

    import_checkpoint(args.hf_model, args.megatron_path, args.torch_dtype, args.overwrite)
    print(f"Wrote {args.megatron_path}.")


def _export(args: argparse.Namespace) -> None:
    from bridge.models.conversion import export_adapter, export_checkpoint
    from bridge.models.pretrained import Pretrained

    model = Pretrained.open(args.hf_model) if args.hf_model else None
    export = export_adapter if args.adapter else export_checkpoint
    export(args.megatron_path, args.hf_path, model, args.torch_dtype, args.overwrite, args.ema)
    print(f"Wrote {args.hf_path}.")
