"""What the model makes of `logger.sample_prompts`: answers, or videos."""

from collections.abc import Callable
from pathlib import Path

from bridge.models.pipeline import Pipeline
from bridge.models.pretrained import Pretrained
from bridge.training.answers import answer_prompts
from bridge.training.config import Config
from bridge.training.passes import Passes
from bridge.training.videos import VideoSampler
from bridge.weights.megatron_files import iteration_name

Preview = Callable[[Passes, int], str]  # collective; from the model at a step to lines for the log


def make_preview(config: Config, model: Pretrained, folder: Path) -> Preview | None:
    if not (prompts := config.logger.sample_prompts):
        return None
    if not isinstance(model, Pipeline):
        return lambda passes, _: answer_prompts(passes, config)
    sampler = VideoSampler(model, prompts, config.sampling, config.rng.seed)

    def write_videos(passes: Passes, iteration: int) -> str:
        paths = [folder / "videos" / f"{iteration_name(iteration)}_{number}.mp4" for number in range(len(prompts))]
        for number, path in enumerate(paths):
            sampler.write(passes, number, path)
        return "".join(f"\n  > {prompt}\n  {path}" for prompt, path in zip(prompts, paths, strict=True))

    return write_videos
