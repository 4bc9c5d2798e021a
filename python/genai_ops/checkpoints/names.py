"""Between a checkpoint's names and a model's, by transformers' own tables."""

from typing import Any

from genai_ops.nn.expert_kinds import Kind
from genai_ops.nn.experts import PROJECTIONS, QuantizedExperts
from genai_ops.nn.linear import QuantizedLinear

SPELLINGS = (PROJECTIONS, ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"))
"""What checkpoints call each of PROJECTIONS."""


class Names:
    def __init__(self, model: Any, transforms: list[Any] | None = None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, WeightRenaming

        transforms = get_model_conversion_mapping(model) if transforms is None else transforms
        self._forwards = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if not isinstance(each, WeightRenaming)]
        self._backwards = [
            each.reverse_transform()
            for each in reversed(get_model_conversion_mapping(model, add_legacy=False))
            if isinstance(each, WeightRenaming) and not isinstance(each, PrefixChange)
        ]
        self._prefix = f"{model.base_model_prefix}."
        modules = dict(model.named_modules(remove_duplicate=False))
        self._modules, self._tensors = set(modules), set[str]()
        for path, module in modules.items():
            own = [*module._parameters, *module._buffers]
            own += ["weight"] * isinstance(module, QuantizedLinear)
            own += module.kind.parameters if isinstance(module, QuantizedExperts) else []
            self._tensors.update(f"{path}.{name}".lstrip(".") for name in own)
        patterns = " ".join(one for each in self._converters for one in each.source_patterns)
        self.projections = SPELLINGS[".w1." in patterns]

    def is_known(self, name: str) -> bool:
        """Whether the model has the module that would hold this tensor."""
        home, experts, _ = name.partition(".experts.")
        return (f"{home}.experts" if experts else name.rpartition(".")[0]) in self._modules

    def renamed(self, stored: str) -> str:
        for renaming in self._forwards:
            stored = renaming.rename_source_key(stored)[0]
        return stored

    def route(self, stored: str) -> tuple[str, Any, str]:
        """Where transformers puts a tensor, with the converter and its pattern if there is one."""
        name, converter, pattern = self.renamed(stored), None, None
        for each in self._converters:
            if (match := each.rename_source_key(name))[1] is not None:
                (name, pattern), converter = match, each
                break
        for guess in (name.removeprefix(self._prefix), self._prefix + name, name):
            if guess in self._tensors:
                return guess, converter, pattern or ""
        return (stored, None, "") if stored in self._tensors else (name, converter, pattern or "")

    def in_the_model(self, stored: str) -> str:
        name = self.renamed(stored)
        guesses = (name, stored, name.removeprefix(self._prefix), self._prefix + name)
        return next(filter(self.is_known, guesses), name)

    def in_a_checkpoint(self, name: str) -> str:
        stored = name
        for renaming in self._backwards:
            stored = renaming.rename_source_key(stored)[0]
        if name in self._tensors:  # A converter would take it for a tensor of another form.
            return stored if self.route(stored)[:2] == (name, None) else name
        return stored if self.in_the_model(stored) == name else name

    def split_weights(self) -> list[str]:
        """The first result of each converter that cuts a layer's weight into several."""
        return [
            each.target_patterns[0]
            for each in self._converters
            if len(each.target_patterns) > 1 == len(each.source_patterns)
            and each.source_patterns[0].endswith(".weight")
        ]

    def spelling_of(self, experts: str, kind: Kind) -> tuple[str, ...] | None:
        """The names of PROJECTIONS, if transformers reads these experts one by one."""
        if not kind.takes_routing:  # For a quantized checkpoint, it makes a layer of each.
            return PROJECTIONS
        for spelling in SPELLINGS:
            stored = self.in_a_checkpoint(f"{experts}.0.{spelling[1]}.weight")
            if self.route(stored)[0] == f"{experts}.{next(iter(kind.stacks))}":
                return spelling
        return None
