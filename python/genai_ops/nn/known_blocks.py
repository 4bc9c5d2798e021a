"""Recognises the decoder blocks that nn/fused_block.py computes.

A class is recognised if its code is, instruction for instruction, that of one of a few models in
the installed transformers. Those models are run beside their fused forms first, in case a release
has changed them.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from genai_ops.nn.block_steps import Attention, Plan
from genai_ops.nn.fused_block import PLAN, FusedBlock
from genai_ops.runtime.backends import use_backend

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
"""Transformers' names, and ours."""
_EAGER = "eager_attention_forward"
"""The fused block calls the model's own, so its code may differ."""


class _Model(NamedTuple):
    name: str
    options: Callable[[Any], dict[str, Any]]
    has_head_norms: bool = False

    def part(self, suffix: str) -> Any:
        folder = self.name.lower()
        home = import_module(f"transformers.models.{folder}.modeling_{folder}")
        return getattr(home, self.name + suffix)


def _own_window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window}


_MODELS = (
    _Model("Llama", lambda _: {}),
    _Model(
        "Mistral", lambda each: {"sliding_window": getattr(each.config, "sliding_window", None)}
    ),
    _Model("Qwen2", _own_window),
    _Model("Qwen3", _own_window, has_head_norms=True),
)


def _instructions(code: CodeType, docstring: str | None = None) -> tuple[Any, ...]:
    constants = [
        _instructions(each) if isinstance(each, CodeType) else repr(each)
        for each in code.co_consts
        if each is not docstring or each is None
    ]
    return code.co_code, code.co_names, code.co_varnames, code.co_argcount, *constants


def _is_transformers_own(function: Any) -> bool:
    """Its decorators, and those of its `kernels` package, leave a function's result as it is."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("transformers.", "kernels."))


def _code_of(function: Any, is_called: bool = False) -> tuple[Any, ...]:
    """With that of the functions that it calls. Anything else is equal only to itself."""
    if isinstance(function, nn.Module) and _is_transformers_own(type(function).forward):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    while hasattr(function, "__wrapped__") and _is_transformers_own(function):
        function = function.__wrapped__
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return (function,)
    names = (name for name in function.__code__.co_names if name != _EAGER)
    called = (function.__globals__.get(name) for name in names)
    return (
        _instructions(function.__code__, function.__doc__),
        function.__defaults__ if is_called else None,
        *(_code_of(each, True) for each in called if callable(each) and each is not function),
    )


def _code_of_class(kind: Any) -> tuple[Any, ...]:
    try:
        return kind.__call__, _code_of(kind.forward)
    except RecursionError:  # It calls functions that call each other, which no known code does.
        return (kind,)


class _Known(NamedTuple):
    """A model, and the code that each of its classes had when it was checked."""

    model: _Model
    code: dict[str, tuple[Any, ...]]

    @classmethod
    def as_it_is(cls, model: _Model) -> "_Known":
        parts = "DecoderLayer", "Attention", "MLP", "RMSNorm"
        return cls(model, {part: _code_of_class(model.part(part)) for part in parts})


def _models_like(kind: type, part: str, among: tuple[_Known, ...]) -> list[_Model]:
    code = _code_of_class(kind)
    return [each.model for each in among if each.code[part] == code]


def _plan(block: Any, among: tuple[_Known, ...]) -> Plan:
    from transformers.activations import ACT2FN
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    norm, kind, mlp = map(type, (block.input_layernorm, block.self_attn, block.mlp))
    attention = None
    for model in _models_like(kind, "Attention", among):
        names = inspect.unwrap(kind.forward).__globals__  # type: ignore[attr-defined]
        functions = names["ALL_ATTENTION_FUNCTIONS"], names[_EAGER], sdpa_attention_forward
        attention = Attention(kind, model.has_head_norms, model.options, *functions)
    return Plan(
        norm if _models_like(norm, "RMSNorm", among) else None,
        attention,
        mlp if _models_like(mlp, "MLP", among) else None,
        {type(ACT2FN[theirs]): ours for theirs, ours in _ACTIVATIONS.items()},
    )


def _agrees_with_its_fused_form(model: _Model) -> bool:
    """On a tiny block, for a prompt and then one more token."""
    from transformers import DynamicCache

    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 1}
    config = model.part("Config")(**sizes, num_attention_heads=4, num_key_value_heads=2)
    config._attn_implementation = "sdpa"
    block = model.part("DecoderLayer")(config, 0).bfloat16().eval()
    for each in block.parameters():
        each.normal_(1, 0.3) if each.dim() == 1 else each.normal_(0, 0.15)
    fused = copy.deepcopy(block)
    fused.__class__ = type("Fused", (FusedBlock, type(block)), {})
    vars(fused)[PLAN] = _plan(fused, (_Known.as_it_is(model),))
    caches = DynamicCache(), DynamicCache()
    for length in (5, 1):
        x, cos, sin = (torch.randn(2, length, size).bfloat16() for size in (64, 16, 16))
        theirs, ours = (
            each(x, cache=held, position_embeddings=(cos, sin)).float()
            for each, held in zip((block, fused), caches, strict=True)
        )
        if not (ours - theirs).norm() < 0.01 * theirs.norm():
            return False
    return True


@cache
def _trusted_models() -> tuple[_Known, ...]:
    def is_trusted(model: _Model) -> bool:
        try:
            return _agrees_with_its_fused_form(model)
        except (
            AttributeError,
            KeyError,
            TypeError,
        ):  # Its modules or their arguments have changed.
            return False

    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        use_backend("cpu"),
    ):
        torch.default_generator.manual_seed(0)
        return tuple(map(_Known.as_it_is, filter(is_trusted, _MODELS)))


def plan_for(block: nn.Module, kind: type) -> Plan | None:
    """None unless the code of `kind`, which is the block's own class, is recognised."""
    among = _trusted_models()
    return _plan(block, among) if _models_like(kind, "DecoderLayer", among) else None
