"""The learning rate of each step."""

import math
from dataclasses import dataclass

from bridge.training.config import Config


@dataclass(frozen=True)
class Schedule:
    lr: float
    min_lr: float
    lr_decay_style: str
    lr_warmup_iters: int
    lr_decay_iters: int
    lr_wsd_decay_iters: int | None

    @classmethod
    def of(cls, config: Config, iterations: int) -> "Schedule":
        optimizer, scheduler = config.optimizer, config.scheduler
        style, end = scheduler.lr_decay_style.lower(), scheduler.lr_decay_iters or iterations
        return cls(
            optimizer.lr,
            optimizer.lr / 10 if optimizer.min_lr is None else optimizer.min_lr,
            style,
            int(scheduler.lr_warmup_fraction * end) if scheduler.lr_warmup_iters is None else scheduler.lr_warmup_iters,
            end,
            (scheduler.lr_wsd_decay_iters or math.ceil(end / 10)) if style == "wsd" else None,
        )

    def rate(self, iteration: int) -> float:
        """As in Megatron and `transformers`, a function of the steps already done, so a warm-up starts at 0."""
        done = iteration - 1
        if done < self.lr_warmup_iters:
            return self.lr * done / self.lr_warmup_iters
        if self.lr_decay_style == "constant":
            return self.lr
        if done >= self.lr_decay_iters:
            return self.min_lr
        start = max(self.lr_warmup_iters, self.lr_decay_iters - (self.lr_wsd_decay_iters or self.lr_decay_iters))
        progress = max(0, done - start) / (self.lr_decay_iters - start)
        left = (1 + math.cos(math.pi * progress)) / 2 if self.lr_decay_style == "cosine" else 1 - progress
        return self.min_lr + (self.lr - self.min_lr) * left
