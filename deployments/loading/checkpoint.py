"""A model's files on this node."""

from dataclasses import dataclass
from pathlib import Path

from deployments.config import ModelSettings
from deployments.loading.configs import check_family, check_pooling_family, is_native
from deployments.loading.files import adapter_base, base_folder, descriptions, fetch, is_gguf, with_weights
from deployments.loading.hub_kernels import allow_hub_kernels, check_quantization
from deployments.loading.quantized.methods import check_quantizer, is_quantized
from deployments.loading.stamps import loaded_files


@dataclass(frozen=True)
class Checkpoint:
    folder: Path  # of the whole model's weights
    adapter: Path | None  # the folder of an adapter to merge into them

    @property
    def is_plain(self) -> bool:
        """Whether the config alone tells transformers which layers the model has."""
        return is_native(self.folder) and not is_gguf(self.folder) and not is_quantized(self.folder)

    def stamp(self) -> list[tuple[str, int, int, int]]:
        """Changes with any file that loading reads. A copy can keep a file's `mtime`, but not its `ctime`."""
        folders = filter(None, (self.folder, self.adapter))
        stats = [(file, file.stat()) for folder in folders for file in sorted(loaded_files(folder)) if file.is_file()]
        return [(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]


def fetch_checkpoint(settings: ModelSettings, device: str) -> Checkpoint:
    """Downloads no weights that are sure not to load. From here on, Hub kernels need `trust_remote_code`."""
    code = settings.trust_remote_code
    described = descriptions(settings.source, settings.revision, code)
    base = adapter_base(described)
    architecture = base_folder(described, code)
    if settings.traits.pools:
        check_pooling_family(described, settings)
    else:
        check_family(architecture, settings)
    check_quantization(architecture, code)
    check_quantizer(architecture, settings, device != "cpu", merging=bool(base))
    own = fetch(settings)
    checkpoint = Checkpoint(with_weights(*base, code), own) if base else Checkpoint(own, None)
    allow_hub_kernels(code)
    return checkpoint
