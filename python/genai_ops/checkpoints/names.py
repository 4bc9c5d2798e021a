"""Between a checkpoint's names and a model's, by transformers' own tables."""

from typing import Any

from genai_ops.nn.experts import PROJECTIONS


class Names:
    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, WeightRenaming

        transforms = get_model_conversion_mapping(model, add_legacy=False)
        self._forwards = [
            each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)
        ]
        self._backwards = [
            each.reverse_transform()
            for each in reversed(transforms)
            if isinstance(each, WeightRenaming) and not isinstance(each, PrefixChange)
        ]
        self._prefix = f"{model.base_model_prefix}."
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        is_mixtrals = any(
            ".w1." in pattern for each in transforms for pattern in each.source_patterns
        )
        self.projections = ("w1", "w3", "w2") if is_mixtrals else PROJECTIONS
        """What a checkpoint calls each of PROJECTIONS."""

    def _is_known(self, name: str) -> bool:
        home, experts, _ = name.partition(".experts.")
        return (f"{home}.experts" if experts else name.rpartition(".")[0]) in self._modules

    def in_the_model(self, stored: str) -> str:
        name = stored
        for renaming in self._forwards:
            name = renaming.rename_source_key(name)[0]
        guesses = (name, stored, name.removeprefix(self._prefix), self._prefix + name)
        return next(filter(self._is_known, guesses), name)

    def in_a_checkpoint(self, name: str) -> str:
        stored = name
        for renaming in self._backwards:
            stored = renaming.rename_source_key(stored)[0]
        return stored if self.in_the_model(stored) == name else name
