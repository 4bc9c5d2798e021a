"""The configs of GPTQ and AWQ."""

import re

from genai_ops.checkpoints.scheme import Config, Scheme, Schemes, choice, mixed_scheme, require

GPTQ_FILE = "quantize_config.json"


def _format(config: Config, keys: tuple[str, str], known: tuple[str, ...]) -> str:
    """Writers give it under either key, or both. The first that is known is the default."""
    spellings = {name: name for name in known}
    given = {key: choice(config, key, spellings) for key in keys if config.get(key) is not None}
    if len(set(given.values())) > 1:
        raise ValueError(", but ".join(f"{key} is {value!r}" for key, value in given.items()))
    return next(iter(given.values()), known[0])


def _gptq_layer(config: Config) -> Scheme:
    if config.get("is_marlin_format"):
        raise ValueError("is_marlin_format is set, and Marlin's layout is not supported")
    layout = _format(config, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    choice(config, "bits", {4: True})
    group = config.get("group_size", -1)
    return mixed_scheme(
        "int4",
        layout,
        group,
        is_symmetric=config.get("sym") is True,
        is_reordered=bool(config.get("desc_act")) and group != -1,
    )


def gptq(config: Config) -> Schemes:
    """GPTQModel's `dynamic` has other settings for some layers. Those after "-:" are floats."""
    scheme = _gptq_layer(config)
    others = [
        (re.compile(pattern.removeprefix("+:")), _gptq_layer(config | settings))
        for pattern, settings in (config.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    ]
    return lambda layer: next((own for pattern, own in others if pattern.match(layer)), scheme)


def awq(config: Config) -> Schemes:
    _format(config, ("version", "format"), ("gemm",))
    if config.get("backend") == "llm-awq":
        raise ValueError("backend is 'llm-awq', whose layout is not supported")
    require(config, bits=4)
    scheme = mixed_scheme("int4", "awq", config.get("group_size", 128), is_symmetric=False)
    return lambda _: scheme
