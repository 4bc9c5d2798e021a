"""The routing ops give the reference's bits, and refuse bad indices and counts."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import genai_ops
from genai_ops import reference
from samples import sample
from support import BF16, E4M3, FLOATS, LAYOUTS, assert_same, check_op, laid_out

pytestmark = pytest.mark.kernels("quantize")

briefly = settings(max_examples=15)
layouts = st.lists(st.sampled_from(LAYOUTS), min_size=4, max_size=4)
index_dtypes = st.sampled_from([torch.int32, torch.int64])
widths = st.sampled_from([0, 1, 7, 16, 48, 301])
floats = st.sampled_from(FLOATS)


def random_rows(*shape, dtype):
    return (torch.randn(shape) * 50).to(dtype)


def valid_count(data, most):
    return data.draw(st.none() | st.integers(0, most).map(lambda count: torch.tensor([count])))


def expert_range(data, experts):
    start = data.draw(st.none() | st.integers(0, experts))
    return start, data.draw(st.none() | st.integers(start or 0, experts))


def spoiled(indices, valid):
    """Indices past the count must not be read."""
    if valid is not None:
        indices[int(valid) :] = -7
    return indices


def check_scatter(op, *args, out, stored=("contiguous",) * 4):
    """`out` is the position of the tensor that is added to."""
    expected = [each.clone() if at == out else each for at, each in enumerate(args)]
    getattr(reference, op)(*expected)
    placed = [
        each if each is None else laid_out(each.clone(), layout)
        for each, layout in zip(args, stored, strict=False)
    ]
    assert getattr(genai_ops, op)(*placed) is None
    assert_same(placed[out], expected[out])


def test_a_worked_example(backend):
    x, scores = torch.tensor([[1.0], [2], [3]]), torch.tensor([[1.0, 9], [8, 2], [3, 7]])
    counts, experts, tokens = genai_ops.index_shuffling(scores)
    assert [t.tolist() for t in (counts, experts, tokens)] == [[1, 2, 3, 3], [0, 1, 1], [1, 0, 2]]
    from_one = [each.tolist() for each in genai_ops.index_shuffling(scores, 1)]
    assert from_one == [[0, 2, 3, 2], [0, 0, -1], [0, 2, -1]]
    rows = genai_ops.gather_scale_dense_tokens(x, tokens, experts, scores)
    assert rows.flatten().tolist() == [16, 9, 21]
    genai_ops.scatter_add_dense_tokens(x, rows, tokens)
    by_rank = torch.tensor([[16, torch.nan, torch.nan], [torch.nan, 9, 21]])[..., None]
    genai_ops.scatter_add_padded_tokens(by_rank, counts[:2], tokens, x)
    assert x.flatten().tolist() == [19, 34, 45]

    rows, counts = torch.arange(1, 6)[:, None], torch.tensor([[1, 2], [1, 1]])
    combined, totals = genai_ops.combine_shuffling(rows, counts)
    assert (combined.flatten().tolist(), totals.tolist()) == ([1, 4, 2, 3, 5], [2, 3, 5])
    combined, totals = genai_ops.combine_shuffling(rows, counts, 1)
    assert (combined.flatten().tolist(), totals.tolist()) == ([2, 3, 5, 0, 0], [3, 3])
    assert genai_ops.split_shuffling(combined, counts, 1).flatten().tolist() == [0, 2, 3, 0, 5]


@briefly
@given(st.integers(0, 40), st.integers(1, 12), floats, layouts, st.data())
def test_index_shuffling(backend, tokens, experts, dtype, stored, data):
    scores = torch.randint(-3, 4, (tokens, experts)).to(dtype)  # With many ties.
    top_k = data.draw(st.integers(1, experts))
    options = (*expert_range(data, experts), valid_count(data, tokens), top_k)
    check_op("index_shuffling", scores, *options, stored=stored)


@pytest.mark.parametrize(("tokens", "experts", "kept"), [(300, 5, 5), (9, 330, 20), (0, 3, 3)])
def test_more_pairs_or_experts_than_a_block_has_threads(backend, tokens, experts, kept):
    torch.set_num_threads(3)
    scores = torch.randn(tokens, experts)
    scores[:, -1] += 9  # Every token goes to this one.
    check_op("index_shuffling", scores, experts - kept, None, None, 3)


def test_nan_wins_and_zeros_tie(backend):
    scores = torch.tensor([[torch.inf, -torch.nan, torch.nan], [-1, -0.0, 0], [-torch.inf] * 3])
    _, experts, tokens = check_op("index_shuffling", scores)
    assert (experts.tolist(), tokens.tolist()) == ([0, 1, 1], [2, 0, 1])


@briefly
@given(st.integers(0, 12), widths, floats, floats, index_dtypes, layouts, st.data())
def test_gathers(backend, rows, width, dtype, score_dtype, index_dtype, stored, data):
    x, scores = random_rows(5, width, dtype=dtype), torch.randn(5, 3).to(score_dtype)
    tokens, experts = torch.randint(5, (rows,), dtype=index_dtype), torch.randint(3, (rows,))
    check_op("gather_along_first_dim", x, tokens, stored=stored)
    valid, cap = valid_count(data, rows), data.draw(st.sampled_from([None, torch.tensor([9.0])]))
    operands = (x, spoiled(tokens, valid), spoiled(experts, valid), scores)
    check_op("gather_scale_dense_tokens", *operands, valid, stored=stored)
    check_op("gather_scale_quant_dense_tokens", *operands, cap, valid, stored=stored)


@pytest.mark.parametrize(("shape", "dtype"), [((4,), torch.int64), ((4, 2, 3), E4M3)])
def test_data_of_any_rank(backend, shape, dtype):
    check_op("gather_along_first_dim", random_rows(*shape, dtype=dtype), torch.tensor([3, 0, 3]))


@briefly
@given(st.integers(0, 20), widths, floats | st.just(torch.int32), index_dtypes, layouts, st.data())
def test_scatters(backend, rows, width, dtype, index_dtype, stored, data):
    ranks, local = data.draw(st.integers(1, 3)), data.draw(st.integers(0, 3))
    out, x = random_rows(3, width, dtype=dtype), random_rows(ranks, rows, width, dtype=dtype)
    indices = torch.randint(3, (rows,), dtype=index_dtype)
    check_scatter("scatter_add_along_first_dim", out, x[0], indices, out=0, stored=stored)
    counts = torch.randint(rows // max(ranks * local, 1) + 1, (ranks * local,), dtype=index_dtype)
    in_use = spoiled(indices.clone(), counts.sum())
    check_scatter("scatter_add_padded_tokens", x, counts, in_use, out, out=3, stored=stored)
    valid = valid_count(data, rows)
    arguments = (out, x[0], spoiled(indices, valid), valid)
    check_scatter("scatter_add_dense_tokens", *arguments, out=0, stored=stored)


@pytest.mark.parametrize("width", [4104, 2101])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32], ids=str)
def test_long_rows_on_many_threads(backend, dtype, width):
    torch.set_num_threads(3)
    x, indices = random_rows(4, width, dtype=dtype), torch.tensor([2, 0, 2, 2])
    check_op("gather_along_first_dim", x, indices, stored=["guarded"])
    check_scatter("scatter_add_along_first_dim", x, x, indices, out=0, stored=["guarded"] * 3)
    if dtype in FLOATS:
        for op in ("gather_scale_dense_tokens", "gather_scale_quant_dense_tokens"):
            check_op(op, x, indices, indices, torch.randn(4, 3), stored=["guarded"])


def test_sums_keep_their_order_through_several_passes_of_the_sort(backend):
    indices = torch.tensor([0, 16, 17, 128, 144, 299])[torch.randint(6, (600,))]
    x = torch.randn(600, 2) * 10.0 ** torch.randint(6, (600, 1))
    check_scatter("scatter_add_along_first_dim", torch.randn(300, 2), x, indices, out=0)


def test_a_sum_is_rounded_once(backend):
    out, ones = torch.full((1, 1), 256, dtype=BF16), torch.ones(8, 1, dtype=BF16)
    genai_ops.scatter_add_along_first_dim(out, ones, torch.zeros(8, dtype=torch.int32))
    assert out.item() == 264


def test_a_scatter_may_read_the_tensor_that_it_writes(backend):
    x = torch.tensor([[1.0], [2], [4]])
    genai_ops.scatter_add_along_first_dim(x, x, torch.tensor([1, 2, 0]))
    assert x.flatten().tolist() == [5, 3, 6]


@briefly
@given(st.integers(1, 3), st.sampled_from([0, 1, 4, 70]), widths, st.booleans(), layouts, st.data())
def test_combine_and_split(backend, ranks, experts, width, is_padded, stored, data):
    counts = torch.randint(2 if experts > 4 else 4, (ranks, experts), dtype=data.draw(index_dtypes))
    rows = ranks * (int(counts.sum(1).max()) + data.draw(st.integers(0, 2)))
    x = random_rows(rows, width, dtype=data.draw(st.sampled_from([BF16, E4M3, torch.int64])))
    options = (*expert_range(data, experts), is_padded)
    combined, _ = check_op("combine_shuffling", x, counts, *options, stored=stored)
    split = check_op("split_shuffling", combined, counts, *options, True, stored=stored)
    assert_same(genai_ops.combine_shuffling(split, counts, *options)[0], combined)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("index_shuffling", {"top_k": 5}, "top_k is 5, but must be from 1 to 4, the experts of"),
        ("index_shuffling", {"top_k": 0}, "top_k is 0"),
        ("index_shuffling", {"expert_index_start": -1}, "expert_index_start is -1"),
        ("index_shuffling", {"expert_index_end": 0}, "expert_index_end is 0, but must be from 1"),
        ("index_shuffling", {"valid_token_count": [4]}, "valid_token_count[0] is 4"),
        (
            "gather_scale_dense_tokens",
            {"token_indices": [0, 3, 0, 0]},
            "token_indices[1] is 3, but x [3, 8] allows 0 to 2",
        ),
        (
            "gather_scale_quant_dense_tokens",
            {"expert_indices": [0, 0, 4, 0]},
            "expert_indices[2] is 4, but scores [3, 4] allows 0 to 3",
        ),
        ("gather_along_first_dim", {"Index": [-1]}, "Index[0] is -1, but Data [3, 8] allows 0 to"),
        ("gather_along_first_dim", {"Data": []}, "Index[0] is 2, but Data [0] is empty"),
        ("scatter_add_along_first_dim", {"Index": [0, 1, 2, 3]}, "Index[3] is 3"),
        ("scatter_add_along_first_dim", {"Src": [[1.0]]}, "Src has dtype torch.float32, but must"),
        ("scatter_add_dense_tokens", {"valid_token_count": [-1]}, "valid_token_count[0] is -1"),
        (
            "scatter_add_dense_tokens",
            {"in_tokens": torch.ones(4, 7, dtype=BF16)},
            "in_tokens [4, 7] and out_tokens [3, 8] differ in their last size, D",
        ),
        (
            "scatter_add_dense_tokens",
            {"out_tokens": torch.ones(8, dtype=BF16).expand(3, 8)},
            "out_tokens has elements that share memory",
        ),
        ("scatter_add_padded_tokens", {"token_counts": [1, 4]}, "token_counts[1] is 4, but"),
        ("scatter_add_padded_tokens", {"token_counts": [1, 1, 1]}, "token_counts has shape [3]"),
        (
            "combine_shuffling",
            {"token_counts": [[1, 2], [1, 1]]},
            "token_counts[1, 1] is 1, but tokens [4, 8] has only 0 rows left",
        ),
        (
            "split_shuffling",
            {"token_counts": [[1, 2], [0, 0]], "is_padded": True},
            "token_counts[0, 1] is 2, but tokens [4, 8] has only 1 rows left for that rank",
        ),
        ("split_shuffling", {"token_counts": [[-1]]}, "token_counts[0, 0] is -1, but must not be"),
        ("split_shuffling", {"token_counts": [[0]] * 3, "is_padded": True}, "tokens has shape"),
        ("combine_shuffling", {"expert_end": 3}, "expert_end is 3, but must be from 0 to 2"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(op, changes, message):
    arguments = sample(op) | {
        k: torch.tensor(v) if type(v) is list else v for k, v in changes.items()
    }
    before = {name: value.clone() for name, value in arguments.items() if torch.is_tensor(value)}
    with pytest.raises((TypeError, ValueError), match=re.escape(f"{op}: {message}")):
        getattr(genai_ops, op)(**arguments)
    for name, value in before.items():
        assert_same(arguments[name], value)
