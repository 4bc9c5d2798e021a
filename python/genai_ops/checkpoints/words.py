"""The int32 words in which checkpoints hold eight unsigned 4-bit values, lowest bits first.

A value is a signed code plus 8, so flipping its top bit converts between the two.
"""

import torch
from torch import Tensor

from genai_ops.ops.codes import joined_nibbles, split_nibbles

PER_WORD = 8
_TOP_BITS = 0x88


def codes_of(words: Tensor) -> Tensor:
    """[N, K / 8] as a layer's codes, [N, K / 2]."""
    return words.flatten().view(torch.uint8).view(len(words), -1) ^ _TOP_BITS


def words_of(codes: Tensor) -> Tensor:
    """Undoes `codes_of`."""
    return (codes ^ _TOP_BITS).contiguous().view(torch.int32)


def signed_values(words: Tensor, is_interleaved: bool = False) -> Tensor:
    """[R, C / 8] as int8 [R, C]. An interleaved word, as AWQ's, has its even columns first."""
    values = split_nibbles(words.flatten()).view(torch.int8).sub_(8)
    return (values.view(-1, 2, 4).mT if is_interleaved else values).reshape(len(words), -1)


def packed_along_rows(values: Tensor) -> Tensor:
    """int8 [R, C] as words [⌈R / 8⌉, C], as compressed-tensors holds zero points."""
    padded = torch.nn.functional.pad(values.T, (0, -len(values) % PER_WORD), value=-8)
    return words_of(joined_nibbles(padded.contiguous())).T.contiguous()
