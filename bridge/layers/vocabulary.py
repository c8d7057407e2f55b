"""Making `GPTModel`'s two ends behave as those of `transformers` do."""

import functools
from typing import Any

import torch


def match_transformers(model: Any, vocab_size: int, pad_token: int | None) -> None:
    for parameter in model.parameters():
        if getattr(parameter, "is_embedding_or_output_parameter", False):
            parameter.data.zero_()  # for the rows that pad the vocabulary, which no weights fill
    if model.pre_process:
        hook = functools.partial(_after_embedding, None if pad_token is None else pad_token % vocab_size)
        model.embedding.register_forward_hook(hook, with_kwargs=True)
    if model.post_process:
        model.output_layer.unpadded_size = vocab_size
        if model.vocab_size > vocab_size:
            model.output_layer.register_forward_hook(_bar_padding_rows)


def _after_embedding(pad: int | None, embedding: Any, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
    if not output.requires_grad:
        # Behind a frozen embedding, a recomputed layer would otherwise get no backward pass.
        return output.detach().requires_grad_(torch.is_grad_enabled())
    if pad is None:
        return output
    # The row of `pad_token_id` gets no gradient as an input.
    is_pad = ((args[0] if args else kwargs["input_ids"]) == pad).T[..., None]
    if len(is_pad) != len(output):
        is_pad = is_pad.split(len(output))[embedding.tp_group.rank()]
    return torch.where(is_pad, output.detach(), output)


def _bar_padding_rows(layer: Any, _: Any, output: tuple[torch.Tensor, Any]) -> tuple[torch.Tensor, Any]:
    logits, bias = output
    first = 0 if logits.shape[-1] == layer.output_size else layer.tp_group.rank() * logits.shape[-1]
    tokens = torch.arange(first, first + logits.shape[-1], device=logits.device)
    return logits.masked_fill(tokens >= layer.unpadded_size, -torch.inf), bias
