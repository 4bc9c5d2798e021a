"""The ops that take T tokens of width D to E experts, on EP ranks, and bring them back.

Indices and counts are int32 or int64 tensors on the operands' device. `valid_token_count` holds one
value; rows from there on are skipped, and their indices are not read.
"""

from typing import Any

import torch
from torch import Tensor

from genai_ops.ops.activation import moe_modules
from genai_ops.ops.fakes import quantized
from genai_ops.ops.registry import op

_ROWS, _SHUFFLING = moe_modules("gather_scatter"), moe_modules("shuffling")


def _sorted_pairs(a: Any) -> tuple[Tensor, ...]:
    tokens, experts = a.routing_scores.shape
    sizes = (experts + 2, tokens * a.top_k, tokens * a.top_k)
    return tuple(a.routing_scores.new_empty(size, dtype=torch.int32) for size in sizes)


def _gathered(x: Tensor, indices: Tensor) -> Tensor:
    return x.new_empty((indices.shape[0], *x.shape[1:]))


def _combined(a: Any) -> tuple[Tensor, Tensor]:
    end = a.token_counts.shape[1] if a.expert_end is None else a.expert_end
    experts = max(end - (a.expert_start or 0), 0)
    return a.tokens.new_empty(a.tokens.shape), a.token_counts.new_empty(experts + 1)


@op(_sorted_pairs, upstream=moe_modules())
def index_shuffling(
    routing_scores: Tensor,
    expert_index_start: int | None = None,
    expert_index_end: int | None = None,
    valid_token_count: Tensor | None = None,
    top_k: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Picks each token's `top_k` experts from scores [T, E], and sorts the pairs by expert.

    Returns int32 counts [E + 2], expert indices and token indices [T · top_k]. The last two counts
    are T and the number of pairs kept, and -1 follows those pairs. Only experts in the range are
    kept, and they are numbered from its start. The lower expert wins a tie, and an expert's tokens
    stay in order.
    """


@op(lambda a: _gathered(a.x, a.token_indices), upstream=_ROWS)
def gather_scale_dense_tokens(
    x: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    scores: Tensor,
    valid_token_count: Tensor | None = None,
) -> Tensor:
    """`x[t] * scores[t, e]` for each pair of indices, in fp32, and rounded once to x's dtype.

    Skipped rows become zeros.
    """


@op(lambda a: quantized(_gathered(a.x, a.token_indices), a.token_indices.shape), upstream=_ROWS)
def gather_scale_quant_dense_tokens(
    x: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    scores: Tensor,
    scale_ub: Tensor | None = None,
    valid_token_count: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`gather_scale_dense_tokens`, quantized from fp32 with a scale for each row.

    Returns the codes and the scales. `scale_ub` holds one value that caps each row's largest
    magnitude.
    """


@op(lambda _: None, writes=["out_tokens"], upstream=_ROWS)
def scatter_add_dense_tokens(
    out_tokens: Tensor,
    in_tokens: Tensor,
    token_indices: Tensor,
    valid_token_count: Tensor | None = None,
) -> None:
    """Adds `in_tokens[i]` to `out_tokens[token_indices[i]]`, in the order of i.

    Floats are summed in fp32 and rounded once.
    """


@op(lambda _: None, writes=["out_tokens"], upstream=_ROWS)
def scatter_add_padded_tokens(
    in_tokens: Tensor, token_counts: Tensor, token_indices: Tensor, out_tokens: Tensor
) -> None:
    """`scatter_add_dense_tokens` from `in_tokens` [EP, N, D], which has all N rows for each rank.

    The rows are sorted by expert, and `token_counts` [E] has each expert's. A row is read from the
    rank that holds its expert, where each rank holds the next E / EP.
    """


@op(_combined, upstream=_SHUFFLING)
def combine_shuffling(
    tokens: Tensor,
    token_counts: Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool = False,
) -> tuple[Tensor, Tensor]:
    """Takes rows from (rank, expert) order to (expert, rank) order, by `token_counts` [EP, E].

    Only experts in the range are kept, and zeros follow their rows. Also returns their counts, and
    then the sum of those. With `is_padded`, rank r's rows start at r · T / EP.
    """


@op(lambda a: a.tokens.new_empty(a.tokens.shape), upstream=_SHUFFLING)
def split_shuffling(
    tokens: Tensor,
    token_counts: Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool = False,
    init_with_zeros: bool = False,
) -> Tensor:
    """The inverse of `combine_shuffling`. Other rows are zeros, whatever `init_with_zeros` is."""


@op(lambda a: _gathered(a.Data, a.Index), upstream=moe_modules())
def gather_along_first_dim(Data: Tensor, Index: Tensor) -> Tensor:
    """`Data[Index]`, for a 1-D Index with no negative value."""


@op(lambda _: None, writes=["Dst"], upstream=moe_modules())
def scatter_add_along_first_dim(Dst: Tensor, Src: Tensor, Index: Tensor) -> None:
    """Adds `Src[i]` to `Dst[Index[i]]`, as `scatter_add_dense_tokens` does."""
