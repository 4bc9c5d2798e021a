"""Matches a checkpoint's tensors with a model's, by their names and shapes alone.

So every fault of a name or a shape shows before a weight is read.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from genai_ops.checkpoints.files import Tensors
from genai_ops.checkpoints.mixed_weights import as_a_float_weight, reader_of
from genai_ops.checkpoints.names import SPELLINGS, Names
from genai_ops.checkpoints.schemes import LayerName, Scheme, Schemes
from genai_ops.checkpoints.sources import Experts, Rearranged, Source, StoredFloats
from genai_ops.checkpoints.stacks import BLOCKS, Fp8Stack, Mxfp4Stack, StoredStack
from genai_ops.checkpoints.weights import StoredWeight, scale_name
from genai_ops.nn.expert_kinds import PROJECTIONS, is_fused_experts, kind_of
from genai_ops.nn.floats import is_conv1d
from genai_ops.runtime.files import BadFileError

UNUSED_KEY = "genai_ops_unused_tensors"
"""In a config: the tensors that `genai-ops quantize` copied, which the model does not use."""
# Older checkpoints hold these, which models now work out.
_DERIVED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
_OF_THE_CACHE = re.compile(r"\.(([kvq]|kv|prob)_scale|[kvq]_proj\.output_scale|prob_output_scale)$")
_OF_A_QUANTIZER = re.compile(
    r"(scales?|scale_(inv|2)|zero_point|qscale_\w+|qweight|qzeros|g_idx|weight_packed|input_rotation)$"
)
_OF_AN_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight")


@dataclass
class Step:
    """Tensors of the checkpoint that are read together, and those of the model that they fill."""

    names: list[str]
    inputs: dict[str, StoredFloats | StoredWeight]
    converter: Any = None
    patterns: dict[str, str] | None = None
    experts: list[list[str]] | None = None
    """For a stack: the input of each of its projections and experts."""

    @property
    def weights(self) -> list[StoredWeight]:
        return [each for each in self.inputs.values() if isinstance(each, StoredWeight)]

    @property
    def is_direct(self) -> bool:
        return self.converter is None and self.experts is None

    def sources(self, model: Any) -> dict[str, Source]:
        if self.experts:
            parts: Any = [[self.inputs[name] for name in part] for part in self.experts]
            return {self.names[0]: Experts(parts)}  # type: ignore[dict-item]
        if not self.patterns:
            return dict(zip(self.names, self.inputs.values(), strict=True))
        inputs = [(name, self.patterns[name], source) for name, source in self.inputs.items()]
        group = Rearranged(model, self.converter, self.names[0], inputs)
        return {name: group.result(name) for name in self.names}


class Plan:
    def __init__(
        self, model: Any, tensors: Tensors, names: Names, scheme_of: Schemes | None
    ) -> None:
        from transformers.core_model_loading import dot_natural_key

        self.model, self.tensors, self.names, self.scheme_of = model, tensors, names, scheme_of
        self.wanted, self.modules = model.state_dict(keep_vars=True), dict(model.named_modules())
        self.steps: dict[str, Step] = {}
        """By the first tensor that each fills."""
        self.unused = set(tensors.entries)
        for stored in sorted(tensors.entries, key=dot_natural_key):
            if not self._add_as_an_expert(stored) and not self._add_as_a_stack(stored):
                self._add(stored)
        for step in self.steps.values():
            self.unused -= {*step.inputs, *(name for each in step.weights for name in each.names)}
            self._require_every_expert(step)
        self.step_of = {name: step for step in self.steps.values() for name in step.names}
        self.ties = dict(self._ties())
        """For each tensor that the checkpoint leaves out, the one that it shares."""

    def _ties(self) -> Iterator[tuple[str, str]]:
        groups: dict[str, list[str]] = {}
        for name, source in self.model.all_tied_weights_keys.items():
            groups.setdefault(source, [source]).append(name)
        shared: dict[int, list[str]] = {}  # As when one module has two names.
        for name, tensor in self.wanted.items():
            shared.setdefault(id(tensor), []).append(name)
        for names in (*groups.values(), *shared.values()):
            if stored := next((name for name in names if name in self.step_of), None):
                yield from ((name, stored) for name in names if name not in self.step_of)

    def _add(self, stored: str) -> None:
        name, converter, pattern = self.names.route(as_a_float_weight(stored))
        if name not in self.wanted:
            return
        source = self._source(stored, name)
        if converter is None:
            if name in self.steps:
                raise self.tensors.error(
                    stored, f"is another name for {min(self.steps[name].inputs)}"
                )
            self.steps[name] = Step([name], {stored: source})
            return
        results = (
            name.replace(converter.target_patterns[0], to) for to in converter.target_patterns
        )
        names = [each for each in dict.fromkeys(results) if each in self.wanted]
        step = self.steps.setdefault(name, Step(names, {}, converter, {}))
        if step.patterns is None:
            raise self.tensors.error(stored, f"is another name for {min(step.inputs)}")
        step.inputs[stored], step.patterns[stored] = source, pattern

    def _add_as_an_expert(self, stored: str) -> bool:
        match = _OF_AN_EXPERT.fullmatch(self.names.in_the_model(as_a_float_weight(stored)))
        if not match or match[1] not in self.modules:
            return False
        if not (kind := kind_of(self.modules[match[1]])):
            return False
        own = next(
            (PROJECTIONS[each.index(match[3])] for each in SPELLINGS if match[3] in each), ""
        )
        stack = next((stack for stack, names in kind.stacks.items() if own in names), "")
        if not stack or int(match[2]) >= len(whole := self.wanted[name := f"{match[1]}.{stack}"]):
            return True
        source, place = self._source(stored, match[0]), kind.stacks[stack].index(own)
        self._require_shape(stored, source, kind.shape_of(stack, whole.shape))
        empty = [[""] * len(whole) for _ in kind.stacks[stack]]
        step = self.steps.setdefault(name, Step([name], {}, experts=empty))
        if step.experts is None or step.experts[place][int(match[2])]:
            raise self.tensors.error(stored, f"is another name for a part of {name}")
        step.inputs[stored] = source
        step.experts[place][int(match[2])] = stored
        return True

    def _add_as_a_stack(self, stored: str) -> bool:
        layer = stored.removesuffix(BLOCKS)
        if not self.scheme_of or (layer == stored and not self.tensors.entries[stored].is_fp8):
            return False
        name, converter, _ = self.names.route(layer)
        path, _, stack = name.rpartition(".")
        kind = kind_of(self.modules[path]) if path in self.modules else None
        if converter or not kind or stack not in kind.stacks:
            return False
        scheme = self.scheme_of(LayerName(layer, name, self.modules[path]))
        if not scheme or scheme.kind != ("float" if layer == stored else "mxfp4"):
            raise self.tensors.error(
                stored, "is quantized, but config.json gives it no such scheme"
            )
        if name in self.steps:
            raise self.tensors.error(stored, f"is another name for {min(self.steps[name].inputs)}")
        reader = Fp8Stack if layer == stored else Mxfp4Stack
        source: StoredStack
        source = reader(self.tensors, layer, scheme, kind, stack, tuple(self.wanted[name].shape))
        self.steps[name] = Step([name], {stored: source})
        return True

    def _require_every_expert(self, step: Step) -> None:
        for place, part in enumerate(step.experts or ()):
            if "" in part:
                home, _, projection, _ = (other := min(step.inputs)).rsplit(".", 3)
                spelling = next(each for each in SPELLINGS if projection in each)
                name = spelling[place] if len(step.experts or ()) > 1 else projection
                folder = self.tensors.entries[other].path.parent
                raise BadFileError(f"{folder}: {home}.{part.index('')}.{name}.weight is missing")

    def _require_shape(
        self, stored: str, source: StoredFloats | StoredWeight, shape: Iterable[int]
    ) -> None:
        if (found := list(source.shape)) != list(shape):
            verb = "has" if source.shape == self.tensors.entries[stored].shape else "unpacks to"
            raise self.tensors.error(
                stored, f"{verb} shape {found}, but the model needs {list(shape)}"
            )

    def _mixed_source(self, stored: str, name: str, scheme: Scheme | None) -> StoredWeight:
        if not scheme or not scheme.layout:
            raise self.tensors.error(stored, "is packed, but config.json gives it no 4-bit scheme")
        layer, module = stored.rpartition(".")[0], self.modules.get(name.removesuffix(".weight"))
        source = reader_of(scheme.kind, scheme.layout)(
            self.tensors,
            layer,
            scheme,
            is_transposed=module is not None and is_conv1d(module),
            has_bias=self.names.route(f"{layer}.bias")[0] in self.wanted,
        )
        if self.names.route(f"{layer}.weight")[1] is None and name in self.wanted:
            self._require_shape(stored, source, self.wanted[name].shape)
        return source

    def _source(self, stored: str, name: str) -> StoredFloats | StoredWeight:
        entry, plain = self.tensors.entries[stored], as_a_float_weight(stored)
        layer, path = plain.removesuffix(".weight"), name.removesuffix(".weight")
        scheme = None
        if self.scheme_of and layer != stored and (len(entry.shape) == 2 or plain != stored):
            scheme = self.scheme_of(LayerName(layer, path, self.modules.get(path)))
        if plain != stored or (scheme and scheme.layout and (entry.is_fp8 or not entry.is_float)):
            return self._mixed_source(stored, name, scheme)
        is_int8 = entry.dtype == "I8" and scheme and scheme.kind == "int"
        awaits_rounding = scheme and scheme.may_be_float and scale_name(self.tensors, layer)
        if not (entry.is_fp8 or is_int8 or awaits_rounding):
            like = self.wanted.get(name)
            if entry.is_float != (like is None or like.is_floating_point()):
                needed = "floats" if like is None else like.dtype
                dtype = self.tensors.read(stored).dtype
                raise self.tensors.error(stored, f"has dtype {dtype}, but the model needs {needed}")
            return StoredFloats(self.tensors, stored)
        if layer == stored or len(entry.shape) != 2:
            raise self.tensors.error(stored, "is quantized, which only a layer's 2-D weight may be")
        if not scheme:
            raise self.tensors.error(stored, "is FP8, but config.json does not quantize it")
        if entry.is_fp8 and scheme.kind != "float":
            raise self.tensors.error(stored, f"is FP8, but config.json says {scheme.kind!r}")
        if self.names.route(stored)[1] is None and name in self.wanted:
            self._require_shape(stored, StoredFloats(self.tensors, stored), self.wanted[name].shape)
        return StoredWeight(self.tensors, layer, scheme)

    def fits(self, step: Step) -> bool:
        """Whether a tensor has the shape that the model needs."""
        shapes = (source.shape for source in step.inputs.values())
        return not step.is_direct or next(shapes) == self.wanted[step.names[0]].shape

    def require_shapes(self) -> None:
        for name, step in self.steps.items():
            for stored, source in step.inputs.items() if step.is_direct else ():
                self._require_shape(stored, source, self.wanted[name].shape)

    def require_all(self, folder: Path) -> None:
        """Transformers would make up what is missing."""
        self._refuse_unknown_experts()
        optional = self.model._keys_to_ignore_on_load_missing or ()
        if lacking := [
            name
            for name in self.wanted
            if name not in self.step_of
            and name not in self.ties
            and not any(re.search(each, name) for each in optional)
        ]:
            first = self.names.in_a_checkpoint(lacking[0])
            raise BadFileError(f"{folder}: {first} is missing{_more(lacking)}")

    def unexpected(self, ignore: list[str]) -> list[str]:
        """The tensors that nothing uses, and that nothing excuses."""
        harmless = (*_DERIVED, *(self.model._keys_to_ignore_on_load_unexpected or ()))
        return sorted(
            name
            for name in self.unused
            if not any(re.search(each, name) for each in harmless)
            and not any(fnmatchcase(name, each) for each in ignore)
        )

    def _refuse_unknown_experts(self) -> None:
        for name in sorted(self.unused):
            match = _OF_AN_EXPERT.fullmatch(self.names.in_the_model(as_a_float_weight(name)))
            module = self.modules.get(match[1]) if match else None
            if module is not None and module._parameters and not is_fused_experts(module):
                raise self.tensors.error(
                    name, f"is for {type(module).__name__}, a kind of experts that is not supported"
                )

    def refuse_dropping(self, scales: list[str], ignore: list[str]) -> None:
        """These are input scales of layers that have to run in floats."""
        for name in scales:
            if not any(fnmatchcase(name, each) for each in ignore):
                pattern = "*." + name.split(".", name.count(".") - 1)[-1]
                raise self.tensors.error(
                    name,
                    f"is for a layer that cannot run quantized; pass ignore={[*ignore, pattern]}",
                )

    def refuse_unused(self, ignore: list[str], only_scales: bool) -> None:
        carried = getattr(self.model.config, UNUSED_KEY, None)
        carried = set(map(str, carried)) if isinstance(carried, list) else set()
        unused = [name for name in self.unexpected(ignore) if name not in carried]
        if only_scales:
            unused = [
                name
                for name in unused
                if _OF_A_QUANTIZER.search(name)
                and self.names.is_known(self.names.in_the_model(name))
            ]
        if unused:
            raise self.tensors.error(unused[0], _why_unused(unused, ignore))


def _why_unused(unused: list[str], ignore: list[str]) -> str:
    problem = f"is used by nothing in the model{_more(unused)}"
    matches = list(map(_OF_THE_CACHE.search, unused))
    if all(matches):
        patterns = ignore + sorted({f"*{each[0]}" for each in matches if each})
        return f"{problem}, whose attention is not quantized; pass ignore={patterns}"
    if ".weight_scale" in unused[0]:
        return f"{problem}; its layer's weight is not quantized, or has another scale"
    if not any(map(_OF_A_QUANTIZER.search, unused)):
        patterns = ignore + sorted({re.sub(r"\d+|[^.]+$", "*", name) for name in unused})
        return f"{problem}; to leave it unused, pass ignore={patterns}"
    return problem


def _more(names: list[str]) -> str:
    return f" (and {len(names) - 1} more)" * (len(names) > 1)
