"""A model's files, in a folder or on the Hugging Face Hub. Of its weights, only the headers are read."""

import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fusedpool.replay.models.fields import read_fields
from fusedpool.replay.trace import ReplayError

if TYPE_CHECKING:
    from huggingface_hub.utils import SafetensorsRepoMetadata  # type: ignore[attr-defined]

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

    def tensor_bytes(self) -> dict[str, int] | None:
        """Each tensor's size once it is loaded. None if there are no safetensors files."""
        headers = self._hub_headers() if self.hub_id else self._local_headers()
        if headers is None:
            return None
        sizes = {}
        for file in headers.files_metadata.values():
            for name, tensor in file.tensors.items():
                start, end = tensor.data_offsets
                # SGLang loads float32 matrices in 16 bits, but not a quantization's scales.
                halved = tensor.dtype == "F32" and len(tensor.shape) > 1 and "scale" not in name
                sizes[name] = (end - start) // 2 if halved else end - start
        return sizes or None

    def index(self) -> Index | None:
        """None if there is no index, or it gives no size."""
        path = self.config_file.with_name(_INDEX)
        if not self._has_own_folder or not path.exists():
            return None
        fields = read_fields(path)
        total_bytes = fields.section("metadata").get("total_size", 0.0)
        if not 0 < total_bytes < 1 << 50:
            return None
        return Index(int(total_bytes), list(fields.section("weight_map").values))

    @property
    def _has_own_folder(self) -> bool:
        """A config under another name is a copy, and the files beside it may be another model's."""
        return self.config_file.name == "config.json"

    def _local_headers(self) -> "SafetensorsRepoMetadata | None":
        folder = self.config_file.parent
        if not self._has_own_folder or not any(folder.glob("model*.safetensors")):
            return None
        import huggingface_hub  # It is slow to import.

        try:
            return huggingface_hub.get_local_safetensors_metadata(folder)
        except Exception as error:  # A download may be unfinished, or the files may be Git LFS pointers.
            warnings.warn(f"the safetensors files in {folder} cannot be read: {_cause(error)}", stacklevel=2)
            return None

    def _hub_headers(self) -> "SafetensorsRepoMetadata | None":
        import huggingface_hub
        from huggingface_hub.errors import NotASafetensorsRepoError

        assert self.hub_id
        try:
            return huggingface_hub.get_safetensors_metadata(self.hub_id)
        except NotASafetensorsRepoError:
            return None
        except Exception as error:  # The client's network errors have no base class of their own.
            warnings.warn(f"the safetensors headers of {self.hub_id} cannot be read: {_cause(error)}", stacklevel=2)
            return None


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
