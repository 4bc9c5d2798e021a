"""`load_model`: transformers' `from_pretrained`, with our quantizer and stricter checks."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from genai_ops.checkpoints import hub, models, schemes, skeleton
from genai_ops.checkpoints.files import Tensors
from genai_ops.nn import acceleration
from genai_ops.nn.calibration import Batches
from genai_ops.nn.convert import is_quantized
from genai_ops.runtime.dtypes import FLOAT_DTYPES
from genai_ops.runtime.extras import require_transformers
from genai_ops.runtime.files import BadFileError
from genai_ops.runtime.host import release_freed_memory
from genai_ops.weights.recipes import check_activations, check_recipe


def load_model(
    path_or_name: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str | None = None,
    recipe: str | None = None,
    skip: Iterable[str] = ("lm_head",),
    ignore: Iterable[str] = (),
    progress: Callable[[int, int], None] | None = None,
    calibration: Batches | None = None,
    activations: str | None = None,
    quantize_head: bool = False,
    accelerate: bool = False,
    **options: Any,
) -> Any:
    """A transformers model, from a quantized checkpoint in a folder or on Hugging Face.

    Args:
        dtype: Of what is not quantized. The default is the checkpoint's.
        recipe: Quantizes a float checkpoint as it loads, as `quantize_model` would with `skip`
            and `calibration`. In a quantized one, the layers in `skip` are widened.
        ignore: Patterns, such as "*.k_scale", of tensors to leave unused. Any other is an error.
        progress: Is called with the steps done, and their total.
        activations: "int8" multiplies the 4-bit layers in integers, which is faster on a CPU.
        quantize_head: Calls `genai_ops.quantize_head` on the model.
        accelerate: Calls `genai_ops.accelerate` on it.
        options: For `from_pretrained`, such as `revision`, `device_map` or `tp_plan`.
    """
    require_transformers("load_model")
    from genai_ops.checkpoints.quantizer import GenAIOpsConfig

    if recipe is not None:
        check_recipe("load_model", recipe)
        check_activations("load_model", recipe, activations)
    dtype = options.pop("torch_dtype", None) or dtype
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in (None, "auto", *FLOAT_DTYPES):
        raise TypeError(f"load_model: dtype is {dtype}, but must be one of {FLOAT_DTYPES}")
    for name in ("quantization_config", "gguf_file", "state_dict", "output_loading_info"):
        if name in options:
            raise TypeError(f"load_model: it takes no {name}; call from_pretrained")
    if torch.device(device).type != "cpu":
        if "device_map" in options:
            raise ValueError("load_model: device and device_map are both given; pass one")
        options["device_map"] = {"": device}
    config = GenAIOpsConfig(
        recipe, skip, ignore=ignore, calibration=calibration, activations=activations
    )
    where = {name: options.pop(name) for name in hub.OPTIONS if name in options}
    folder = hub.folder_of(path_or_name, variant=options.get("variant"), **where)
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise BadFileError(f"{folder}: it is an adapter; load its base, and call load_adapter")
    if not (folder / "config.json").exists() and any(folder.glob("*.gguf")):
        raise BadFileError(f"{folder}: it holds GGUF, which is not supported")
    scheme_of = None if recipe else schemes.read(folder)
    if recipe:
        schemes.require_float(folder)
    elif scheme_of is None:
        raise BadFileError(
            f"{folder / 'config.json'}: it has no quantization_config; pass a recipe to quantize it"
        )
    model = _from_pretrained(
        folder, config._for_a_checkpoint(scheme_of, True, progress), dtype, options
    )
    if not is_quantized(model):
        raise BadFileError(f"{folder}: it has no quantized linear layer")
    if not Path(path_or_name).expanduser().is_dir():
        model.name_or_path = model.config.name_or_path = os.fspath(path_or_name)
    if quantize_head:
        models.quantize_head(model)
        release_freed_memory()
    return acceleration.accelerate(model) if accelerate else model


def _from_pretrained(folder: Path, quantization: Any, dtype: Any, options: dict[str, Any]) -> Any:
    Tensors(folder, options.get("variant")).__exit__()  # Its errors name the file and the cause.
    skeleton.generation_config(folder)
    kind, config, options = skeleton.read_config(folder, **options)
    try:
        model = kind.from_pretrained(
            folder,
            config=config,
            quantization_config=quantization,
            dtype=skeleton.dtype_of(config) if dtype in (None, "auto") else dtype,
            **options | {"use_safetensors": True},
        )
    except (BadFileError, MemoryError):
        raise
    except Exception:
        if not options.get("trust_remote_code"):
            skeleton.build(folder, None, torch.device("cpu"))  # It says if the config is at fault.
        raise
    model.is_quantized = False  # Else transformers refuses `half` and `float`, which work.
    return model.requires_grad_(False)


class Loader:
    """Fills a model that `skeleton.build` has made, as `load_model` would."""

    def __init__(
        self,
        model: Any,
        tensors: Tensors,
        device: torch.device,
        scheme_of: schemes.Schemes | None,
        recipe: str | None,
        skip: Iterable[str],
    ) -> None:
        self.model, self.tensors, self.device = model, tensors, device
        self.scheme_of, self.recipe, self.skip = scheme_of, recipe, skip

    def plan(self, folder: Path, ignore: list[str]) -> list[Callable[[], None]]:
        from genai_ops.checkpoints.quantizer import GenAIOpsConfig

        def fill() -> None:
            config = GenAIOpsConfig(self.recipe, self.skip, ignore=ignore)
            config = config._for_a_checkpoint(self.scheme_of, is_strict=True)
            options = {"device_map": {"": self.device}}
            vars(self.model).update(
                vars(_from_pretrained(folder, config, self.model.dtype, options))
            )
            models.guard_weight_readers(self.model)

        return [fill]
