"""The hardware that a repository can be made for, and NVIDIA's containers."""

from dataclasses import dataclass

from isotrope.contract.traits import Traits

# Each tag's Python. 24.10 is the last with V100 support, and runs on drivers older than CUDA 13's.
CONTAINERS = {"26.07": "3.12", "24.10": "3.10"}
CONTAINERS_WITH_TOKENIZERS_V1 = ("26.07",)  # it needs Python 3.11


@dataclass(frozen=True)
class Target:
    memory_gib: int  # on a CPU, what we assume that a model may take
    max_batch_size: int  # texts; the native backends lower it to what memory allows
    peak_tflops: int = 0  # of a GPU, for dense fp16 products with fp32 sums, by its data sheet
    max_default_instances: int = 3  # nodes with a small GPU often have only four cores for it
    bf16: bool = True
    fp8: bool = False
    gpu: bool = True
    queue_delay_us: int = 500
    queue_timeout_s: int = 10  # for interactive requests; bulk ones wait longer
    container: str = "26.07"

    @property
    def request_size(self) -> int:
        """A GPU needs full batches. On a CPU, small requests spread a call over the instances."""
        return self.max_batch_size if self.gpu else Traits.request_size


TARGETS = {
    # No queue delay: requests gather while the instances are busy, and a lone one never waits.
    "cpu": Target(16, 128, gpu=False, queue_delay_us=0, queue_timeout_s=120),
    "t4": Target(15, 256, peak_tflops=65, bf16=False),
    "2080ti": Target(11, 256, peak_tflops=54, bf16=False),
    "v100": Target(16, 256, peak_tflops=125, bf16=False, container="24.10"),
    "a10": Target(22, 256, peak_tflops=125),
    "l4": Target(22, 256, peak_tflops=121, fp8=True),
    "a100": Target(40, 512, peak_tflops=312, max_default_instances=6),
    "h100": Target(79, 512, peak_tflops=989, max_default_instances=8, fp8=True),
}
