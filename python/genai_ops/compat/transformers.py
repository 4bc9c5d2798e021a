"""Makes transformers run quantized checkpoints on our kernels."""

import functools
import inspect
import warnings
from pathlib import Path
from typing import Any

from genai_ops.checkpoints import schemes
from genai_ops.runtime.extras import require_transformers
from genai_ops.runtime.files import BadFileError


def install_in_transformers() -> None:
    """From now on, `from_pretrained` and `pipeline` load each format that `load_model` does.

    Float checkpoints, other formats and calls with another `quantization_config` load as before.
    """
    require_transformers("install_in_transformers")
    from transformers import modeling_utils

    from genai_ops.checkpoints.quantizer import GenAIOpsConfig

    # Its registries refuse a method that it has itself, and cannot tell FP8 from INT4 within one.
    theirs: Any = modeling_utils.get_hf_quantizer
    if getattr(theirs, "is_genai_ops", False):
        return

    @functools.wraps(theirs)
    def get_hf_quantizer(config: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        # load_model has read the scheme itself, and has taken it out of the config.
        is_open = given is None or (isinstance(given, GenAIOpsConfig) and given._schemes is None)
        if is_open and not kwargs.get("gguf_file"):
            frame = inspect.currentframe()
            caller = frame.f_back.f_locals if frame and frame.f_back else {}
            if scheme_of := _schemes_of(config, caller, is_asked_for=given is not None):
                if given is not None and given.recipe and not given.ignore:
                    warnings.warn(
                        "from_pretrained: the checkpoint is quantized already, "
                        f"so it keeps its own scheme in place of {given.recipe!r}",
                        stacklevel=2,
                    )
                schemes.remove_quantization(config)
                given = (given or GenAIOpsConfig())._for_a_checkpoint(scheme_of)
        return theirs(config, given, *args, **kwargs)

    vars(get_hf_quantizer)["is_genai_ops"] = True
    vars(modeling_utils)["get_hf_quantizer"] = get_hf_quantizer


def _schemes_of(config: Any, caller: dict[str, Any], is_asked_for: bool) -> schemes.Schemes | None:
    """`caller` has the variables of `from_pretrained`, which alone knows where the files are."""
    from transformers.utils import cached_file

    whole = vars(config) | {"text_config": vars(config.get_text_config())}
    name, quantization = caller.get("pretrained_model_name_or_path"), schemes.quantization_of(whole)
    if name is None or not isinstance(quantization, dict | None):
        return None  # The caller has brought the weights, or a config of their own.

    def find(file: str) -> Path | None:
        errors = ("gated_repo", "missing_entries", "connection_errors")
        quietly: Any = {f"_raise_exceptions_for_{each}": False for each in errors}
        found = cached_file(name, file, **quietly, **caller["download_kwargs"])
        return Path(found) if found else None

    try:
        scheme_of = schemes.of_config(Path(name, "config.json"), whole, find)
        if (quantization or {}).get("kv_cache_scheme") and not is_asked_for:
            raise BadFileError(f"{name}: its attention is quantized")
    except BadFileError as error:
        if is_asked_for:
            raise
        if (quantization or {}).get("quant_method") in (None, *schemes.METHODS):
            warnings.warn(f"genai_ops leaves this model to transformers: {error}", stacklevel=2)
        return None
    return scheme_of
