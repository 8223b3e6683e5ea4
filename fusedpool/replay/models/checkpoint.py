"""A model's files, in a folder or on the Hugging Face Hub. Of its weights, only the headers are read."""

import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from fusedpool.replay.models.fields import read_fields
from fusedpool.replay.trace import ReplayError

_INDEX = "model.safetensors.index.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Index:
    """What a checkpoint's index says of it."""

    total_bytes: int
    tensor_names: list[str]


@dataclass(frozen=True)
class Checkpoint:
    config_file: Path
    hub_id: str | None = None

    def tensor_bytes(self) -> dict[str, int]:
        """Each tensor's size once it is loaded. Empty if there are no safetensors files that can be read."""
        if not self.hub_id and not self._beside("model*.safetensors"):
            return {}
        import huggingface_hub  # It is slow to import.
        from huggingface_hub.errors import NotASafetensorsRepoError

        try:
            if self.hub_id:
                headers = huggingface_hub.get_safetensors_metadata(self.hub_id)
            else:
                headers = huggingface_hub.get_local_safetensors_metadata(self.config_file.parent)
        except NotASafetensorsRepoError:
            return {}
        except Exception as error:  # The network may fail, a download be unfinished, or the files be Git LFS pointers.
            place = self.hub_id or self.config_file.parent
            warnings.warn(f"the safetensors files in {place} cannot be read: {_cause(error)}", stacklevel=2)
            return {}
        sizes = {}
        for file in headers.files_metadata.values():
            for name, tensor in file.tensors.items():
                start, end = tensor.data_offsets
                # SGLang loads float32 matrices in 16 bits, but not a quantization's scales.
                halved = tensor.dtype == "F32" and len(tensor.shape) > 1 and "scale" not in name
                sizes[name] = (end - start) // 2 if halved else end - start
        return sizes

    def index(self) -> Index | None:
        """None if there is no index, or it gives no size."""
        for fields in map(read_fields, self._beside(_INDEX)):
            if 0 < (total_bytes := fields.section("metadata").get("total_size", 0.0)) < 1 << 50:
                return Index(int(total_bytes), list(fields.section("weight_map").values))
        return None

    def _beside(self, pattern: str) -> list[Path]:
        """A config under another name is a copy, and the files beside it may be another model's."""
        return list(self.config_file.parent.glob(pattern)) if self.config_file.name == "config.json" else []


def find_checkpoint(name: str) -> Checkpoint:
    """From a config file, a model's folder, or an id such as `Qwen/Qwen3-8B` that names nothing on this machine."""
    if _HUB_ID.fullmatch(name) and not name.endswith(".json") and not os.path.lexists(name):
        return Checkpoint(config_file(_download_configs(name)), name)
    return Checkpoint(config_file(Path(name)))


def config_file(path: Path) -> Path:
    """`path`, or the config in that folder."""
    if not os.path.isdir(path):
        return path
    # A model's folder in the Hugging Face cache holds a folder for each revision.
    found = list(path.glob("config.json")) or list(path.glob("snapshots/*/config.json"))
    if len(found) != 1:
        raise ReplayError(f"{path} holds " + ("several snapshots; name one" if found else "no config.json"))
    return found[0]


def _download_configs(hub_id: str) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        folder = huggingface_hub.snapshot_download(
            hub_id, allow_patterns=["config.json", "hf_quant_config.json", _INDEX]
        )
    except Exception as error:
        raise ReplayError(
            f"cannot read {hub_id}: there is no such file or folder, and the Hugging Face Hub gave no such model "
            f"({_cause(error)}). A gated model needs `hf auth login` or HF_TOKEN"
        ) from None
    return Path(folder)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
