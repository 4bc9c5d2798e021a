"""Tensor parallelism for `QuantizedLinear`, through torch's `parallelize_module`.

These take the arguments of torch's styles of the same names, and leave other layers to those.
A model that transformers spreads by its own plan has the classes whose names end in Share.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, parallel

from genai_ops.nn.dtensors import as_dtensor
from genai_ops.nn.expert_parallel import ExpertParallel
from genai_ops.nn.experts import Fp8Experts, QuantizedExperts
from genai_ops.nn.linear import Fp8Linear, QuantizedLinear
from genai_ops.ops.derivatives import without_a_gradient
from genai_ops.ops.linear import _quantized_linear
from genai_ops.weights.recipes import QuantizedWeight
from genai_ops.weights.shares import Share, beside_the_largest, cuttable_at

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel"]
_N, _K = 0, 1


def partial_sums(layer: QuantizedLinear, input: Tensor, group: Any) -> Tensor:
    """This rank's term of the result, in fp32, for a layer that is cut along K."""
    row, n, k = layer._format, layer.out_features, layer.in_features
    if row.is_mixed:
        bias: Tensor | None = layer.bias
        if bias is not None and group.rank():  # It is added once, but each copy has a gradient.
            bias = bias - bias.detach() if bias.requires_grad else None
        x = layer._rows_of(input).float()
        return layer._mixed_product(x, bias).view(*input.shape[:-1], n)

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        bias = bias if group.rank() == 0 else None
        if not row.quantizes_input:
            operands = x.float(), layer.packed_weight, layer.weight_scale, bias
            return _quantized_linear(*operands, n, k, layer.recipe, layer._layout)
        if row.activation_block[1] or layer.input_scale is not None:
            return layer._multiply(*layer._quantize(x), bias, torch.float32)
        codes, scale = layer._quantize(beside_the_largest(x, [group]))
        return layer._multiply(codes[:, :k], scale, bias, torch.float32)

    y = layer._with_gradient(layer._rows_of(input), layer.bias, product)
    return y.view(*input.shape[:-1], n)


class _AsAShare(nn.Module):
    """One rank's part of a layer, inside the `forward` that transformers has wrapped around it."""

    share: Share

    def forward(self, *inputs: Tensor, **options: Any) -> Tensor:
        y: Tensor
        if isinstance(self, QuantizedLinear) and (groups := self.share.groups[_K]):
            y = partial_sums(self, inputs[0], groups[0]).to(inputs[0].dtype)
        else:
            y = super().forward(*inputs, **options)
        # Transformers does not sum every such layer's input gradient over the ranks.
        return without_a_gradient("a layer of a tensor-parallel model", y.detach(), {"input": y})


class LinearShare(_AsAShare, QuantizedLinear):
    pass


class Fp8LinearShare(_AsAShare, Fp8Linear):
    pass


class ExpertsShare(_AsAShare, Fp8Experts):  # type: ignore[misc]
    pass


class QuantizedExpertsShare(_AsAShare, QuantizedExperts):  # type: ignore[misc]
    pass


def as_a_share(layer: nn.Module, floats: nn.Module, share: Share) -> None:
    kinds = {QuantizedLinear: LinearShare, Fp8Linear: Fp8LinearShare, Fp8Experts: ExpertsShare}
    kinds[QuantizedExperts] = QuantizedExpertsShare
    layer.__class__ = kinds[type(layer)]
    whole = sum(map(torch.numel, floats.parameters())) - sum(map(torch.numel, layer.parameters()))
    vars(layer).update(share=share, whole_elements=whole)


class ShardedLinear(QuantizedLinear):
    """One rank's part of a layer. Its features count that part, and its state dict has DTensors."""

    mesh: DeviceMesh
    style: Any
    cut: int
    whole: dict[str, tuple[tuple[int, ...], Placement]]
    """Each sharded or replicated tensor's full shape, and how it is spread."""

    def forward(self, input: Tensor) -> Tensor:
        mesh, style, (n, row_bytes) = self.mesh, self.style, self.whole["weight"][0]
        sizes = n, row_bytes * 8 // self._format.bits
        wanted = Replicate() if self.cut == _N else Shard(input.dim() - 1)
        if not isinstance(input, DTensor):
            (given,) = style.input_layouts
            is_along_k = isinstance(given, Shard) and given.dim in (-1, input.dim() - 1)
            input = (
                as_dtensor(input, mesh, Shard(input.dim() - 1), (*input.shape[:-1], sizes[_K]))
                if is_along_k
                else DTensor.from_local(input, mesh, [given])
            )
        # A rank that has only some of the outputs has only a part of the input's gradient.
        of_gradient = Partial() if self.cut == _N else wanted
        x = input.redistribute(mesh, [wanted]).to_local(grad_placements=[of_gradient])
        shape = (*input.shape[:-1], sizes[_N])
        if self.cut == _N:
            y = as_dtensor(super().forward(x), mesh, Shard(len(shape) - 1), shape)
        else:  # The parts are summed in fp32, and rounded once.
            y = as_dtensor(partial_sums(self, x, mesh.get_group()), mesh, Partial(), shape)
        result = y.redistribute(mesh, style.output_layouts).to(x.dtype)
        return result.to_local() if style.use_local_output else result  # type: ignore[attr-defined]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, (shape, placement) in self.whole.items():
            key = prefix + name
            destination[key] = as_dtensor(destination[key], self.mesh, placement, shape)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        local = dict(state_dict)
        for name, (_, placement) in self.whole.items():
            if isinstance(value := local.get(prefix + name), DTensor):
                local[prefix + name] = value.redistribute(self.mesh, [placement]).to_local()
        super()._load_from_state_dict(local, prefix, *rest)


class ShardedFp8Linear(ShardedLinear, Fp8Linear):
    """A sharded `Fp8Linear` is still one."""


def _shard(layer: QuantizedLinear, mesh: DeviceMesh, style: Any, cut: int) -> QuantizedLinear:
    """In place, since `parallelize_module` drops what a style returns for a submodule."""
    caller, weight, ranks = type(style).__name__, layer._held(), mesh.size()
    if isinstance(layer, ShardedLinear):
        raise ValueError(f"{caller}: the layer is sharded already")
    feature, size = ("out_features", "in_features")[cut], weight.shape[cut]
    step = -(-size // ranks)
    if step * (ranks - 1) >= size:
        raise ValueError(
            f"{caller}: {feature} is {size}, which leaves one of {ranks} ranks nothing"
        )
    weight = cuttable_at(weight, step) if cut == _K else weight
    block = weight.format.block[cut]
    if block and ranks > 1 and step % block:
        raise ValueError(
            f"{caller}: {feature} is {size}, so each of {ranks} ranks would get {step}, "
            f"but a {layer.recipe} layer can be cut only between its blocks of {block}"
        )
    rank, runs = mesh.get_local_rank(), [(range(side),) for side in weight.shape]
    runs[cut] = (range(size)[rank * step : (rank + 1) * step],)
    part = Share(tuple(runs), ((), ())).of_a_weight(f"{caller}: the layer", weight)
    is_cut = {"weight": True, "weight_scale": block > 0, "weight_zero_point": True}
    is_cut["bias"] = cut == _N
    tensors = weight.parts | ({} if layer.bias is None else {"bias": layer.bias})
    whole = {
        name: (tuple(tensor.shape), Shard(cut) if is_cut.get(name) else Replicate())
        for name, tensor in tensors.items()
    }

    def own_copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.detach().to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)

    layer.out_features, layer.in_features = part.shape
    if weight.block_size and weight.block_size != layer.block_size:
        layer.block_size, layer._format = weight.block_size, weight.format
    layer._hold_all(QuantizedWeight(*map(own_copy, part)))
    if layer.bias is not None:
        bias = layer.bias.chunk(ranks)[rank] if cut == _N else layer.bias
        layer.bias = nn.Parameter(own_copy(bias), requires_grad=False)
    layer.__class__ = ShardedFp8Linear if isinstance(layer, Fp8Linear) else ShardedLinear
    vars(layer).update(mesh=mesh, style=style, cut=cut, whole=whole)
    return layer.to(mesh.device_type)


class ColwiseParallel(parallel.ColwiseParallel):
    """Each rank keeps some of the output features, with their scales and bias."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, QuantizedLinear):
            return _shard(module, device_mesh, self, _N)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """Each rank keeps some of the input features, and the ranks' results are summed."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, QuantizedLinear):
            return _shard(module, device_mesh, self, _K)
        return super()._apply(module, device_mesh)
