"""The GPUs that plans are made for, in nodes of eight with a network port for each, as in NVIDIA's DGX systems."""

from typing import NamedTuple

from bridge.runtime.device import PEAK_TFLOPS

NODE = 8
USABLE_SHARE = 0.92  # of the memory. The rest goes to CUDA's context, NCCL's buffers and fragmentation


class Gpu(NamedTuple):
    """Peak rates from the data sheets. Those of links are in one direction."""

    name: str
    memory_gb: float  # GiB, as torch sees it
    memory_rate: float  # bytes/s
    nvlink_rate: float
    network_rate: float
    has_fp8: bool = True  # at twice the rate of bf16

    @property
    def flops(self) -> float:
        return PEAK_TFLOPS[self.name] * 1e12

    @property
    def usable_gb(self) -> float:
        return self.memory_gb * USABLE_SHARE


GPUS = {
    "a100": Gpu("A100", 79, 2.04e12, 300e9, 25e9, has_fp8=False),
    "h100": Gpu("H100", 79, 3.35e12, 450e9, 50e9),
    "h200": Gpu("H200", 139, 4.8e12, 450e9, 50e9),
    "b200": Gpu("B200", 178, 8e12, 900e9, 50e9),
}
