"""GPUs by name: their memory as the driver reports it, and their speed as the data sheet does."""

import re
from dataclasses import dataclass
from typing import Literal

from fusedpool.replay.trace import ReplayError

GB = 1 << 30  # as in SGLang's logs
MAX_GB = 1024

# SGLang chooses its attention back end by this. "other" is any other NVIDIA GPU.
Platform = Literal["hopper", "blackwell", "amd", "other", "unknown"]


@dataclass(frozen=True)
class Gpu:
    name: str
    mib: float
    platform: Platform = "unknown"
    terabytes_per_second: float | None = None
    teraflops: float | None = None  # dense, in 16 bits
    runs_mxfp4: bool = True  # whether SGLang has kernels for such weights on it
    per_node: int = 8


GPUS = [
    Gpu("L4", 23_034, "other", 0.3, 121, runs_mxfp4=False),
    Gpu("A10", 23_028, "other", 0.6, 125, runs_mxfp4=False),
    Gpu("RTX-4090", 24_564, "other", 1.0, 165, runs_mxfp4=False),
    Gpu("RTX-5090", 32_607, "other", 1.8, 209),
    Gpu("A100-40GB", 40_960, "other", 1.55, 312, runs_mxfp4=False),
    Gpu("L40S", 46_068, "other", 0.86, 362, runs_mxfp4=False),
    Gpu("A100-80GB", 81_920, "other", 2.0, 312, runs_mxfp4=False),
    Gpu("H100-PCIe", 81_559, "hopper", 2.0, 756),
    Gpu("H100", 81_559, "hopper", 3.35, 989),
    Gpu("H100-NVL", 95_830, "hopper", 3.9, 835),
    Gpu("H20", 97_871, "hopper", 4.0, 148),
    Gpu("GH200", 97_871, "hopper", 4.0, 989),
    Gpu("H200", 143_771, "hopper", 4.8, 989),
    Gpu("B200", 183_359, "blackwell", 7.7, 2250),
    Gpu("B300", 275_040, "blackwell", 7.7, 2250),
    Gpu("GB200", 189_471, "blackwell", 8.0, 2500, per_node=4),
    Gpu("GB300", 284_208, "blackwell", 8.0, 2500, per_node=4),
    Gpu("MI300X", 196_592, "amd", 5.3, 1307, runs_mxfp4=False),
    Gpu("MI325X", 262_128, "amd", 6.0, 1307, runs_mxfp4=False),
    Gpu("MI355X", 294_896, "amd", 8.0, 2500),
]


def find_gpu(text: str) -> Gpu:
    """By its name, here or in nvidia-smi, or by its memory, such as `80` or `80GB`."""
    for gpu in GPUS:
        if _key(gpu.name) == _key(text):
            return gpu
    size = re.fullmatch(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*(?:gi?b?)?\s*", text, re.IGNORECASE)
    if size and 1 <= float(size[1]) <= MAX_GB:
        return Gpu(f"{float(size[1]):g} GB GPU", float(size[1]) * 1024)
    names = ", ".join(gpu.name for gpu in GPUS)
    raise ReplayError(f"--gpu takes one GPU's memory, from 1 to {MAX_GB:,} GB, or one of {names}; not {text[:80]!r}")


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|amd|instinct|sxm\d?|hbm\de?|\b80 ?gb?\b|[\s_-]", "", name.lower())
