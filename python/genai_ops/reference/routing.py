"""The routing references. The ops give the same bits."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from genai_ops import ops
from genai_ops.reference._layouts import group_slices
from genai_ops.reference._registry import reference_of
from genai_ops.reference._rounding import cast, multiplier, row_amax


def _in_use(valid_token_count: Tensor | None) -> slice:
    return slice(None if valid_token_count is None else int(valid_token_count))


@reference_of(ops.index_shuffling)
def index_shuffling(a: Any) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts = a.routing_scores.shape
    wanted = range(experts)[a.expert_index_start : a.expert_index_end]
    scores = a.routing_scores[_in_use(a.valid_token_count)].float()
    picks = scores.argsort(dim=1, descending=True, stable=True)[:, : a.top_k]
    picks, pairs = picks.flatten().sort(stable=True)
    is_kept = (picks >= wanted.start) & (picks < wanted.stop)
    picks, pairs = picks[is_kept], pairs[is_kept]
    counts = torch.cat([picks.bincount(minlength=experts), picks.new_tensor([tokens, len(picks)])])
    rest = (0, tokens * a.top_k - len(picks))
    return (
        counts.int(),
        F.pad(picks - wanted.start, rest, value=-1).int(),
        F.pad(pairs // a.top_k, rest, value=-1).int(),
    )


def _scaled_rows(a: Any) -> Tensor:
    used = _in_use(a.valid_token_count)
    tokens, experts = a.token_indices[used], a.expert_indices[used]
    rows = a.x.new_zeros(len(a.token_indices), a.x.shape[1], dtype=torch.float32)
    rows[used] = a.x[tokens].float() * a.scores[tokens, experts].float()[:, None]
    return rows


@reference_of(ops.gather_scale_dense_tokens)
def gather_scale_dense_tokens(a: Any) -> Tensor:
    return _scaled_rows(a).to(a.x.dtype)


@reference_of(ops.gather_scale_quant_dense_tokens)
def gather_scale_quant_dense_tokens(a: Any) -> tuple[Tensor, Tensor]:
    rows = _scaled_rows(a)
    factor = multiplier(row_amax(rows), a.scale_ub)
    return cast(rows * factor[:, None]), factor.reciprocal()


@reference_of(ops.gather_along_first_dim)
def gather_along_first_dim(a: Any) -> Tensor:
    return a.Data.index_select(0, a.Index)


@reference_of(ops.scatter_add_along_first_dim)
def scatter_add_along_first_dim(a: Any) -> None:
    sums = a.Dst.to(torch.float32 if a.Dst.is_floating_point() else a.Dst.dtype, copy=True)
    for index, row in zip(a.Index.tolist(), a.Src, strict=True):
        sums[index] += row
    a.Dst.copy_(sums)


@reference_of(ops.scatter_add_dense_tokens)
def scatter_add_dense_tokens(a: Any) -> None:
    used = _in_use(a.valid_token_count)
    scatter_add_along_first_dim(a.out_tokens, a.in_tokens[used], a.token_indices[used])


@reference_of(ops.scatter_add_padded_tokens)
def scatter_add_padded_tokens(a: Any) -> None:
    ranks = len(a.in_tokens)
    sizes = a.token_counts.reshape(ranks, len(a.token_counts) // ranks).sum(1)
    rows = torch.cat([a.in_tokens[rank, own] for rank, own in enumerate(group_slices(sizes))])
    scatter_add_along_first_dim(a.out_tokens, rows, a.token_indices[: len(rows)])


def _runs(a: Any) -> Iterator[tuple[slice, slice]]:
    """The rows of each rank and expert: in (rank, expert) order, and in (expert, rank) order."""
    counts, packed = a.token_counts.tolist(), 0
    for expert in range(len(counts[0]))[a.expert_start : a.expert_end]:
        for rank, own in enumerate(counts):
            share = len(a.tokens) // len(counts)
            start = sum(own[:expert]) + (
                rank * share if a.is_padded else sum(map(sum, counts[:rank]))
            )
            yield slice(start, start + own[expert]), slice(packed, packed + own[expert])
            packed += own[expert]


@reference_of(ops.combine_shuffling)
def combine_shuffling(a: Any) -> tuple[Tensor, Tensor]:
    result = a.tokens.new_zeros(a.tokens.shape)
    for by_rank, by_expert in _runs(a):
        result[by_expert] = a.tokens[by_rank]
    totals = a.token_counts[:, a.expert_start : a.expert_end].sum(0)
    return result, torch.cat([totals, totals.sum()[None]]).to(a.token_counts.dtype)


@reference_of(ops.split_shuffling)
def split_shuffling(a: Any) -> Tensor:
    result = a.tokens.new_zeros(a.tokens.shape)
    for by_rank, by_expert in _runs(a):
        result[by_rank] = a.tokens[by_expert]
    return result
