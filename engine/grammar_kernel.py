"""Applies llguidance's token masks to logits, in one launch.

A mask is a row of int32 words, in which bit `t % 32` of word `t // 32` allows token `t`. The kernel
only stores, so it never reads the logits.
"""

import torch
import triton
import triton.language as tl

_BLOCK = 4096


def forbid_tokens(logits: torch.Tensor, masks: torch.Tensor, pairs: torch.Tensor) -> None:
    """`logits` [rows, vocabulary], `masks` [masks, words], `pairs` [pairs, 2] of (row, mask)."""
    vocab_size = logits.shape[1]
    grid = (len(pairs), triton.cdiv(vocab_size, _BLOCK))
    _forbid[grid](logits, masks, pairs, logits.stride(0), masks.stride(0), vocab_size, BLOCK=_BLOCK)


# The pairs lie behind the masks in one buffer. Their alignment varies, and must not cause a second build.
@triton.jit(do_not_specialize_on_alignment=["pairs"])
def _forbid(logits, masks, pairs, row_stride, mask_stride, vocab_size, BLOCK: tl.constexpr):
    row = tl.load(pairs + 2 * tl.program_id(0)).to(tl.int64)
    mask = tl.load(pairs + 2 * tl.program_id(0) + 1).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + mask * mask_stride + tokens // 32, mask=tokens < vocab_size, other=-1)
    is_forbidden = (words >> (tokens % 32)) & 1 == 0
    tl.store(logits + row * row_stride + tokens, float("-inf"), mask=is_forbidden)
