"""A checkpoint's transformers config, and its model with no weights yet."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from genai_ops.checkpoints.schemes import remove_quantization
from genai_ops.runtime.files import BadFileError


@contextmanager
def _blaming_the_config(folder: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Each model checks its config in its own way.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise BadFileError(
            f"{folder / 'config.json'}: transformers cannot build it: {reason}"
        ) from error


def read_config(
    folder: Path, config: Any = None, trust_remote_code: bool = False, **options: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """The model's class, its config as a float model's, and the options that are left."""
    import transformers

    with _blaming_the_config(folder):
        if not isinstance(config, transformers.PreTrainedConfig):
            config, options = transformers.AutoConfig.from_pretrained(
                config or folder,
                return_unused_kwargs=True,
                trust_remote_code=trust_remote_code,
                **options,
            )
            options.pop("name_or_path", None)
        remove_quantization(config := copy.deepcopy(config))
        kind = getattr(transformers, (config.architectures or [""])[0], None)
    is_a_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if not is_a_model or (trust_remote_code and getattr(config, "auto_map", None)):
        kind = transformers.AutoModelForCausalLM
    return kind, config, options | {"trust_remote_code": trust_remote_code}


def dtype_of(config: Any) -> torch.dtype:
    return config.dtype if config.dtype in (torch.float16, torch.float32) else torch.bfloat16


def generation_config(folder: Path) -> Any:
    """None if there is none. Transformers would pass over one that is damaged."""
    import transformers

    if not (path := folder / "generation_config.json").exists():
        return None
    try:
        return transformers.GenerationConfig.from_pretrained(folder)
    except (OSError, ValueError, TypeError) as error:
        raise BadFileError(f"{path}: {error}") from error


def build(folder: Path, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Its tensors are on the meta device, until `Loader` fills them on `device`."""
    kind, config, _ = read_config(folder)
    make = getattr(kind, "_from_config", None) or kind.from_config
    with _blaming_the_config(folder), torch.device("meta"):
        model = make(config, dtype=dtype or dtype_of(config))
    if model.can_generate():
        model.generation_config = generation_config(folder) or model.generation_config
    return model.eval().requires_grad_(False)
