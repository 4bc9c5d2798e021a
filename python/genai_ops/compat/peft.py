"""Lets PEFT put LoRA adapters on quantized layers, whichever of the two is imported first.

PEFT picks an adapter by its layer's class, and has no registry for new ones. Nothing changes for
any other layer.
"""

import copy
import functools
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from genai_ops.compat.imports import when_imported
from genai_ops.nn import QuantizedExperts, QuantizedLinear, TiedEmbedding
from genai_ops.nn.convert import is_quantized
from genai_ops.nn.experts import PROJECTIONS


def support_peft() -> None:
    when_imported("peft", lambda _: _extend_peft())


def _extend_peft() -> None:
    try:
        from peft import PeftModel
        from peft.tuners import tuners_utils
        from peft.tuners.lora import model as lora
        from peft.utils import ModulesToSaveWrapper
        from peft.utils import transformers_weight_conversion as conversion

        from genai_ops.compat.lora import LoraLinear, widened

        dispatch, include = lora.dispatch_default, tuners_utils._maybe_include_all_linear_layers
        convert = conversion.convert_peft_config_for_transformers
        update, set_up_prompts = ModulesToSaveWrapper.update, PeftModel._setup_prompt_encoder
    except (ImportError, AttributeError) as error:
        warnings.warn(f"genai_ops cannot add its layers to this PEFT: {error}", stacklevel=1)
        return

    @functools.wraps(dispatch)
    def dispatch_default(target: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
        base = target.get_base_layer() if hasattr(target, "get_base_layer") else target
        if isinstance(base, QuantizedLinear) and options.get("parameter_name") is None:
            return LoraLinear(target, adapter_name, *args, **options)
        return dispatch(target, adapter_name, *args, **options)

    @functools.wraps(include)
    def include_all_linear_layers(config: Any, model: Any) -> Any:
        _refuse_experts(config, model)
        _exclude_projections(config, model)
        with _as_linear_layers(model):
            return include(config, model)

    @functools.wraps(convert)
    def convert_for_transformers(config: Any, model: Any, *args: Any, **options: Any) -> Any:
        with _as_linear_layers(model):
            if any(isinstance(each, QuantizedExperts) for each in model.modules()):
                include(config, model)  # Else "all-linear" would take in the experts.
            return convert(config, model, *args, **options)

    @functools.wraps(update)
    def update_modules_to_save(wrapper: Any, adapter_name: str, **options: Any) -> Any:
        if adapter_name not in wrapper.modules_to_save and is_quantized(wrapper.original_module):
            wrapper.modules_to_save[adapter_name] = widened(copy.deepcopy(wrapper.original_module))
        return update(wrapper, adapter_name, **options)

    @functools.wraps(set_up_prompts)
    def set_up_prompt_encoder(model: Any, *args: Any, **options: Any) -> Any:
        """PEFT finds the embedding by its parameter, which a tied one lacks."""
        base = model.base_model
        tied = {name: x for name, x in base.named_modules() if isinstance(x, TiedEmbedding)}
        with ExitStack() as undo:
            for name, embedding in tied.items():
                undo.callback(base.set_submodule, name, embedding)
                base.set_submodule(name, embedding.widened())
            result = set_up_prompts(model, *args, **options)
            found = [name for name in tied if base.get_submodule(name) is model.word_embeddings]
        if found:
            model.word_embeddings = tied[found[0]]
        return result

    PeftModel._setup_prompt_encoder = set_up_prompt_encoder
    ModulesToSaveWrapper.update = update_modules_to_save
    lora.dispatch_default = dispatch_default
    tuners_utils._maybe_include_all_linear_layers = include_all_linear_layers
    conversion.convert_peft_config_for_transformers = convert_for_transformers


@contextmanager
def _as_linear_layers(model: nn.Module) -> Iterator[None]:
    """While PEFT works out an adapter's targets, it finds an `nn.Linear` for each of our layers."""
    with ExitStack() as undo:
        for parent in list(model.modules()):
            for name, layer in parent.named_children():
                if isinstance(layer, QuantizedLinear):
                    undo.callback(setattr, parent, name, layer)
                    sizes = layer.in_features, layer.out_features
                    setattr(parent, name, nn.Linear(*sizes, device="meta"))
        yield


def _exclude_projections(config: Any, model: Any) -> None:
    """The experts' parts are named like layers, but the float model has no such modules."""
    homes = {
        name.rpartition(".")[2]
        for name, each in model.named_modules()
        if isinstance(each, QuantizedExperts)
    }
    names = {f"{home}.{part}" for home in homes for part in PROJECTIONS}
    if names and isinstance(excluded := getattr(config, "exclude_modules", None), str):
        config.exclude_modules = "|".join([excluded, *(f".*{re.escape(each)}" for each in names)])
    elif names and hasattr(config, "exclude_modules"):
        config.exclude_modules = names.union(excluded or ())


def _refuse_experts(config: Any, model: Any) -> None:
    """PEFT would find no such parameter, and pass over that part of an adapter."""
    targets = getattr(config, "target_parameters", None) or ()
    for name, layer in model.named_modules() if targets else ():
        parameters = (f".{name}.{part}" for part in ("gate_up_proj", *PROJECTIONS[1:]))
        if isinstance(layer, QuantizedExperts) and any(
            each.endswith(f".{target}") for each in parameters for target in targets
        ):
            raise ValueError(
                f"the adapter targets {name}, but quantized experts take none; "
                "put 'experts' in skip, or leave them out of the adapter"
            )
