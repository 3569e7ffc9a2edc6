"""Applies llguidance's token masks to logits, in one launch.

A mask is a row of int32 words, in which bit `t % 32` of word `t // 32` allows token `t`. One buffer
holds the masks and then, for each row to edit, the pair (row, mask). The kernel never reads a logit.
"""

import torch
import triton
import triton.language as tl

_BLOCK = 2048


def forbid_tokens(logits: torch.Tensor, buffer: torch.Tensor, num_pairs: int) -> None:
    """`logits` is [rows, vocabulary], with a last stride of 1."""
    vocab_size = logits.shape[1]
    grid = (num_pairs, triton.cdiv(vocab_size, _BLOCK))
    _forbid[grid](logits, buffer, len(buffer) - 2 * num_pairs, logits.stride(0), vocab_size, BLOCK=_BLOCK)


# One build serves every batch, and any slice of the logits.
@triton.jit(do_not_specialize=["pairs_at", "row_stride"], do_not_specialize_on_alignment=["logits"])
def _forbid(logits, buffer, pairs_at, row_stride, vocab_size, BLOCK: tl.constexpr):
    pair = buffer + pairs_at + 2 * tl.program_id(0)
    row = tl.load(pair).to(tl.int64)
    words = buffer + tl.load(pair + 1).to(tl.int64) * tl.cdiv(vocab_size, 32)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(words + tokens // 32, mask=tokens < vocab_size, other=-1)
    is_forbidden = ((word >> (tokens % 32)) & 1) == 0
    lowest = tl.full((BLOCK,), float("-inf"), tl.float32).to(logits.dtype.element_ty)
    tl.store(logits + row * row_stride + tokens, lowest, mask=is_forbidden)
