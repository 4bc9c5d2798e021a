"""Expert parallelism for `QuantizedExperts`, where each rank has tokens of its own."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from genai_ops.nn.convert import is_sharded
from genai_ops.nn.dtensors import as_dtensor
from genai_ops.nn.experts import PROJECTIONS, Fp8Experts, QuantizedExperts
from genai_ops.ops.checks import refuse_shape
from genai_ops.ops.derivatives import without_a_gradient

_CALLER = "ExpertParallel"


class _Dispatching(nn.Module):
    """It holds the experts from `bounds[rank]` up to the next bound."""

    mesh: DeviceMesh
    bounds: list[int]

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """A distributed checkpoint would take plain tensors for replicas, and keep only one."""
        state, prefix = super().state_dict(*arguments, **options), options.get("prefix", "")
        homes = tuple(f"{prefix}{name}." for name in PROJECTIONS)
        for key, local in state.items():
            if key.startswith(homes) and not key.endswith("input_scale_ub"):
                shape = self.bounds[-1], *local.shape[1:]
                state[key] = as_dtensor(local, self.mesh, Shard(0), shape)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key, value in state_dict.items():
            if key.startswith(prefix) and isinstance(value, DTensor):
                state_dict[key] = value.redistribute(self.mesh, [Shard(0)]).to_local()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), *rows.shape[1:])
        distributed.all_to_all_single(result, rows, received, sent, self.mesh.get_group())
        return result

    def _counts(self, experts: Tensor) -> tuple[list[int], list[int]]:
        """The rows to send to each rank, and to receive. A bad index is an error on every rank."""
        ranks, count = self.mesh.size(), self.bounds[-1]
        sent = torch.searchsorted(experts, experts.new_tensor(self.bounds)).diff()
        sent = sent.where(((experts >= 0) & (experts <= count)).all(), -1)
        received = self._exchange(sent, [1] * ranks, [1] * ranks).tolist()
        if -1 in received:
            raise ValueError(
                f"{_CALLER}: top_k_index on rank {received.index(-1)} has an index "
                f"outside 0 to {count}"
            )
        return sent.tolist(), received

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        for name, each in (("top_k_index", top_k_index), ("top_k_weights", top_k_weights)):
            if each.shape != (*hidden_states.shape[:-1], top_k_index.shape[-1]):
                refuse_shape(_CALLER, name, each, "must have top_k values for each token")
        with torch.no_grad():
            experts, pairs = top_k_index.flatten().long().sort(stable=True)
            sent, received = self._counts(experts)
            experts, pairs = experts[: sum(sent)], pairs[: sum(sent)]
            x = hidden_states.reshape(-1, hidden_states.shape[-1])[pairs // top_k_index.shape[-1]]
            rows, own = (self._exchange(each, sent, received) for each in (x, experts[:, None]))
            own -= self.bounds[self.mesh.get_local_rank()]
            results = self._exchange(
                super().forward(rows, own, rows.new_ones(own.shape)), received, sent
            )
            by_pair = results.new_zeros(top_k_index.numel(), results.shape[1], dtype=torch.float32)
            by_pair[pairs] = results.float()
            y = (by_pair.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(-2)
        inputs = {"hidden_states": hidden_states, "top_k_weights": top_k_weights}
        return without_a_gradient(_CALLER, y.to(hidden_states.dtype), inputs)


class ShardedExperts(_Dispatching, QuantizedExperts):  # type: ignore[misc]
    pass


class ShardedFp8Experts(_Dispatching, Fp8Experts):  # type: ignore[misc]
    pass


class ExpertParallel(ParallelStyle):
    """Each rank keeps a run of the experts, and tokens travel to them and back.

    Every rank must make every call, though it may have no token. The counts of rows are read on the
    host, so a graph cannot capture it.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, QuantizedExperts):
            raise TypeError(f"{_CALLER}: a {type(module).__name__} is no QuantizedExperts")
        if is_sharded(module):
            raise ValueError(f"{_CALLER}: the experts are sharded already")
        if module.has_post_expert_norm or not module.kind.takes_routing:
            raise ValueError(f"{_CALLER}: load these experts with a distributed_config instead")
        count, ranks = module.num_experts, device_mesh.size()
        step = -(-count // ranks)  # As a DTensor is cut.
        if step * (ranks - 1) >= count:
            raise ValueError(f"{_CALLER}: {count} experts leave one of {ranks} ranks nothing")
        bounds = [min(step * rank, count) for rank in range(ranks + 1)]
        start, end = list(pairwise(bounds))[device_mesh.get_local_rank()]
        held: Any
        for name, held in zip(module._names, module.projections(), strict=True):
            own = type(held)(end - start, map(held.of_expert, range(start, end)))
            bias = None if held.bias is None else held.bias[start:end]
            setattr(module, name, own._finished(bias, held.activations))
        module.__class__ = ShardedFp8Experts if isinstance(module, Fp8Experts) else ShardedExperts
        vars(module).update(mesh=device_mesh, bounds=bounds, num_experts=end - start)
        return module.to(device_mesh.device_type)
