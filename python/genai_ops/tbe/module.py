"""FBGEMM's inference module for table-batched embeddings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.ops.lookup import _tbe_lookup
from genai_ops.runtime.arrays import takes_arrays
from genai_ops.runtime.host import on_huge_pages
from genai_ops.runtime.loading import require_own_memory, writing_to
from genai_ops.tbe import options, state
from genai_ops.tbe.enums import BoundsCheckMode, EmbeddingLocation, PoolingMode, SparseType, member
from genai_ops.tbe.layout import Layout, Table, integer
from genai_ops.tbe.quantize import checked_fp8, table_rows
from genai_ops.tbe.slices import prepare_to_move

Split = tuple[Tensor, Tensor | None]


class IntNBitTableBatchedEmbeddingBagsCodegen(nn.Module):
    """Looks up many quantized tables in one call. docs/tbe.md describes the arguments."""

    weights: Tensor
    """Every table's rows. It is empty until they are initialized."""
    index_remappings_array: Tensor
    _remapping_sizes: list[int | None]
    bounds_check_warning: Tensor
    """How many indices and offsets of the last call were out of range."""

    def __init__(
        self,
        embedding_specs: Sequence[tuple[str, int, int, SparseType, EmbeddingLocation]],
        feature_table_map: Sequence[int] | None = None,
        index_remapping: Sequence[Tensor | None] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        weight_lists: Sequence[Split] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        cache_algorithm: Any = None,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: Any = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = 4,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: list[list[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
    ) -> None:
        options.refuse_unsupported(locals())
        super().__init__()
        if not embedding_specs:
            raise ValueError("embedding_specs is empty, but must have a table")
        tables = [
            Table.checked(spec, f"embedding_specs[{i}]") for i, spec in enumerate(embedding_specs)
        ]
        place = options.device_for(tables, device)
        self.feature_table_map = options.features_for(tables, feature_table_map)
        self.pooling_mode = member(PoolingMode, pooling_mode, "pooling_mode")
        bounds_check_mode = member(BoundsCheckMode, bounds_check_mode, "bounds_check_mode")
        self.bounds_check_mode_int = int(bounds_check_mode)
        output = member(SparseType, output_dtype, "output_dtype")
        options.check_results(tables, self.pooling_mode, output)
        self.output_dtype, self._result_dtype = output.as_int(), output.as_dtype()
        self.fp8_exponent_bits, self.fp8_exponent_bias = checked_fp8(
            4 if fp8_exponent_bits is None else fp8_exponent_bits,
            7 if fp8_exponent_bias is None else fp8_exponent_bias,
            ("fp8_exponent_bits", "fp8_exponent_bias"),
        )
        if indices_dtype not in (torch.int32, torch.int64):
            raise TypeError(
                f"indices_dtype is {indices_dtype}, but must be torch.int32 or torch.int64"
            )
        self.indices_dtype, self.feature_names_per_table = indices_dtype, feature_names_per_table
        self.feature_names = [table.name for table in tables]
        self.total_D = sum(tables[t].dim for t in self.feature_table_map)
        self._names = [tables[t].name for t in self.feature_table_map]
        self._given_alignment = (
            None if row_alignment is None else integer(row_alignment, "row_alignment", 1, 4096)
        )
        self._layout = self._layout_for(tables, place)
        self.weight_initialized = False
        self.register_buffer("weights", torch.empty(0, dtype=torch.uint8, device=place), False)
        self.register_buffer("index_remappings_array", None, False)
        count = torch.zeros(1, dtype=torch.int64, device=place)
        self.register_buffer("bounds_check_warning", count, False)
        self.set_index_remappings(index_remapping or [None] * len(tables))
        if weight_lists:
            self.assign_embedding_weights(weight_lists)

    @classmethod
    def from_embedding_bags(
        cls,
        bags: Mapping[str, nn.EmbeddingBag] | Sequence[nn.EmbeddingBag],
        weight_type: SparseType | Sequence[SparseType] = SparseType.INT8,
        **arguments: Any,
    ) -> IntNBitTableBatchedEmbeddingBagsCodegen:
        """Quantizes each bag into a table, on their device. `arguments` go to the constructor."""
        named = dict(
            bags.items()
            if hasattr(bags, "items")
            else ((str(i), bag) for i, bag in enumerate(bags))
        )
        is_one = not isinstance(weight_type, Sequence) or isinstance(weight_type, str)
        types: Any = [weight_type] * len(named) if is_one else weight_type
        if not named or len(types) != len(named):
            raise ValueError(
                f"weight_type has {len(types)} types for {len(named)} bags; "
                "there must be a bag, and a type for each"
            )
        first = next(iter(named.values()))
        for name, bag in named.items():
            options.check_bag(bag, f"bags[{name!r}]", first)
        given = arguments.pop("device", None)
        device = first.weight.device if given is None else torch.device(given)
        specs = [
            (name, bag.num_embeddings, bag.embedding_dim, kind, options.location_of(device))
            for (name, bag), kind in zip(named.items(), types, strict=True)
        ]
        arguments.setdefault("pooling_mode", PoolingMode[first.mode.upper()])
        module = cls(specs, device=device, **arguments)
        module.initialize_weights()
        for rows, table in zip(module._rows(), module.embedding_specs, strict=True):
            weight = named[table.name].weight
            rows.copy_(table_rows(f"bags[{table.name!r}]", weight, table.type, module._fp8))
        return module

    @takes_arrays
    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Bag b of feature f is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`."""
        self._require_weights()
        buffers: dict[str, Any] = self._buffers
        weights = buffers["weights"]
        if weights.is_cuda:
            indices, offsets, per_sample_weights = _moved(
                weights.device, indices, offsets, per_sample_weights
            )
        return _tbe_lookup(
            weights,
            buffers["index_remappings_array"],
            indices,
            offsets,
            per_sample_weights,
            buffers["bounds_check_warning"],
            self._placements,
            self._names,
            int(self.pooling_mode),
            self.bounds_check_mode_int,
            self._result_dtype,
            self.fp8_exponent_bits,
            self.fp8_exponent_bias,
        )

    @property
    def embedding_specs(self) -> list[Table]:
        return list(self._layout.tables)

    @property
    def row_alignment(self) -> int:
        return self._layout.row_alignment

    @property
    def current_device(self) -> torch.device:
        return self.weights.device

    def initialize_weights(self) -> None:
        """Makes room for the tables, as zeros, unless there is room already."""
        if not self.weight_initialized:
            self.weights = _zeros(self._layout.size, self.current_device)
            self.weight_initialized = True

    def fill_random_weights(self) -> None:
        """With values from about -1 to 1, which unlike random bytes are all finite."""
        self.initialize_weights()
        for rows, table in zip(self._rows(), self.embedding_specs, strict=True):
            for part in rows.split((1 << 22) // table.dim + 1):
                values = torch.rand(len(part), table.dim, device=rows.device) * 2 - 1
                if table.type is SparseType.FP8:
                    exponent = 2**self.fp8_exponent_bits - 1 - self.fp8_exponent_bias
                    values *= min(1.0, 2.0**exponent)
                with writing_to(self):
                    part.copy_(table_rows(table.name, values, table.type, self._fp8))

    def assign_embedding_weights(self, q_weight_list: Sequence[Split]) -> None:
        """Copies in all that `split_embedding_weights` gives, FBGEMM's or ours, or nothing."""
        tables = self.embedding_specs
        if len(q_weight_list) != len(tables):
            raise ValueError(
                f"the weights are for {len(q_weight_list)} tables, but the module has {len(tables)}"
            )
        for (codes, header), table in zip(q_weight_list, tables, strict=True):
            shape = (table.rows, table.used_bytes - table.header_bytes)
            state.check_bytes(codes, f"the weight of table {table.name!r}", shape)
            if table.header_bytes or header is not None:
                shape = (table.rows, table.header_bytes)
                state.check_bytes(header, f"the scale and bias of table {table.name!r}", shape)
        sources = [each for split in q_weight_list for each in split]
        if not self.weights.is_meta and any(each is not None and each.is_meta for each in sources):
            raise ValueError("a weight is on the meta device, which holds no data")
        self.initialize_weights()
        views = [each for split in self.split_embedding_weights() for each in split]
        pairs = [
            (to, source)
            for to, source in zip(views, sources, strict=True)
            if to is not None and source is not None
        ]
        with writing_to(self):
            state.fill(self.weights, pairs)

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[Split]:
        """Views of each table's bytes: the codes and the scale and bias, or else whole rows."""
        mode = 1 if split_scale_shifts else 0
        return [split[:2] for split in self.split_embedding_weights_with_scale_bias(mode)]

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Mode 0 gives padded rows; 1 the codes, and the scale and bias; 2 those as two fp16."""
        mode = integer(split_scale_bias_mode, "split_scale_bias_mode", 0, 2)
        self._require_weights()
        if mode == 0:
            require_own_memory(type(self).__name__, self)
            return [(rows, None, None) for rows in self._layout.padded_rows(self.weights)]
        splits: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for rows, table in zip(self._rows(), self.embedding_specs, strict=True):
            header, codes = rows[:, : table.header_bytes], rows[:, table.header_bytes :]
            if table.type.is_float() or mode == 1:
                splits.append((codes, None if table.type.is_float() else header, None))
            elif rows.stride(0) % 2:
                raise ValueError(
                    f"table {table.name!r} has rows of {rows.stride(0)} bytes, so its scales have "
                    "no fp16 view; use split_scale_bias_mode=1, or an even row_alignment"
                )
            else:
                scale, bias = header[:, :2].view(torch.float16), header[:, 2:].view(torch.float16)
                splits.append((codes, scale, bias))
        return splits

    def set_index_remappings(
        self,
        index_remapping: Sequence[Tensor | None],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        """For each table, None or the row of each index, where -1 prunes it."""
        tables = self.embedding_specs
        if len(index_remapping) != len(tables):
            raise ValueError(
                f"index_remapping has {len(index_remapping)} entries, "
                f"but there are {len(tables)} tables"
            )
        wide = any(table.rows >= 2**31 for table in tables)
        parts = [self.weights.new_empty(0, dtype=torch.int64 if wide else self.indices_dtype)]
        for i, (mapping, table) in enumerate(zip(index_remapping, tables, strict=True)):
            if mapping is not None:
                options.check_remapping(mapping, f"index_remapping[{i}]", table)
                parts.append(mapping.to(parts[0]))
        joined, held = torch.cat(parts), self._buffers["index_remappings_array"]
        sizes = [None if mapping is None else len(mapping) for mapping in index_remapping]
        if held is not None and (held.dtype, sizes) == (joined.dtype, self._remapping_sizes):
            require_own_memory("set_index_remappings", self)
            with writing_to(self):
                held.data.copy_(joined)  # A captured graph points at it.
        else:
            self.index_remappings_array, self._remapping_sizes = joined, sizes
        # The meta device drops the values, so they wait here for a real one.
        self._waiting_remappings = list(index_remapping) if joined.is_meta else None
        self.recompute_module_buffers()

    set_index_remappings_array = set_index_remappings

    def recompute_module_buffers(self) -> None:
        """Works out anew what the kernels are told of the tables."""
        self._placements = self._layout.for_the_core(self.feature_table_map, self._remapping_sizes)

    def extra_repr(self) -> str:
        tables = (f"{t.name!r}: {t.rows} x {t.dim} {t.type.name}" for t in self.embedding_specs)
        return f"{', '.join(tables)}, pooling_mode={self.pooling_mode.name}"

    @property
    def _fp8(self) -> tuple[int, int]:
        return self.fp8_exponent_bits, self.fp8_exponent_bias

    def _require_weights(self) -> None:
        if not self.weight_initialized:
            raise RuntimeError(
                "the tables have no weights yet; pass weight_lists, or call "
                "assign_embedding_weights, load_state_dict or initialize_weights"
            )

    def _rows(self) -> list[Tensor]:
        require_own_memory(type(self).__name__, self)
        return self._layout.rows(self.weights)

    def _remappings(self) -> list[Tensor | None]:
        sizes = self._remapping_sizes
        parts = self.index_remappings_array.split([size or 0 for size in sizes])
        return [None if size is None else part for part, size in zip(parts, sizes, strict=True)]

    def _layout_for(self, tables: list[Table], device: torch.device) -> Layout:
        if device.type != "meta":
            tables = [table._replace(location=options.location_of(device)) for table in tables]
        on_host = tables[0].location is EmbeddingLocation.HOST
        return Layout(tables, self._given_alignment or (1 if on_host else 16))

    def _apply(
        self, fn: Callable[[Tensor], Tensor], recurse: bool = True
    ) -> IntNBitTableBatchedEmbeddingBagsCodegen:
        """A GPU wants its rows aligned, so a move may lay them out anew."""
        empty = self.weights.new_empty(0)
        layout = self._layout_for(self.embedding_specs, device := fn(empty).device)
        anew = None
        if self.weight_initialized and layout.row_bytes != self._layout.row_bytes:
            anew = _zeros(layout.size, device)
            for to, source in zip(layout.rows(anew), self._rows(), strict=True):
                state.copy_rows(to, source)
            self.weights = empty  # The device may have no room for both layouts.
        with writing_to(self):
            for buffer in self.buffers(recurse=False):
                prepare_to_move(buffer)
        nn.Module._apply(self, fn, recurse)
        self.weights, self._layout = self.weights if anew is None else anew, layout
        if self._waiting_remappings and device.type != "meta":
            self.set_index_remappings(self._waiting_remappings)
        self.recompute_module_buffers()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight_initialized:
            own = state.of(self.embedding_specs, self._fp8, self._rows(), self._remappings())
            destination.update({prefix + key: value for key, value in own.items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        strict, missing_keys, unexpected_keys, error_msgs = rest
        # This runs the hooks, and loads whatever a subclass has added.
        others: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, others, error_msgs
        )
        own = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        tables, keys = self.embedding_specs, state.keys_of(self.embedding_specs)
        mapping_keys = [f"index_remapping.{i}" for i in range(len(tables))]
        if not state.is_fbgemms(own):
            known = keys + mapping_keys
            unexpected_keys += [key for key in others if key.removeprefix(prefix) not in known]
            if own.keys().isdisjoint(known):
                missing_keys += [prefix + key for key in keys]
                return
        try:
            state.check(own, prefix, tables, self._fp8)
            require_own_memory("", self, prefix)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))
            return
        rows = [own[key] for key in keys[1:]]
        if self.weights.is_meta != rows[0].is_meta:
            if not local_metadata.get("assign_to_params_buffers"):
                problem = f"only one of the module and {prefix}tables.0 is on meta"
                error_msgs.append(f"{problem}; use assign=True")
                return
            self.weight_initialized, self._waiting_remappings = False, None
            self.weights = self.weights.new_empty(0)
            self.to_empty(device=rows[0].device, recurse=False).bounds_check_warning.zero_()
        self.initialize_weights()
        with writing_to(self):
            state.fill(self.weights, list(zip(self._rows(), rows, strict=True)))
        self.set_index_remappings([own.get(key) for key in mapping_keys])


def _zeros(size: int, device: torch.device) -> Tensor:
    return on_huge_pages(torch.empty(size, dtype=torch.uint8, device=device)).zero_()


def _moved(device: torch.device, *tensors: Any) -> list[Any]:
    """FBGEMM's module takes its inputs from the host too."""
    return [
        t.to(device, non_blocking=True) if isinstance(t, Tensor) and t.is_cpu else t
        for t in tensors
    ]
