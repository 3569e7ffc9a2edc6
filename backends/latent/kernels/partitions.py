"""`helix.merge_partitions` in one launch. It reads the ranks' results where the exchange left them."""

import torch
import triton
import triton.language as tl


def merge_partitions(outs: torch.Tensor, stats: torch.Tensor, out: torch.Tensor) -> None:
    """The token and head axes of `outs` and of `stats` could be flattened into one."""
    ranks, tokens, heads, dim = outs.shape
    outs, stats = outs.view(ranks, -1, dim), stats.view(ranks, -1, 2)
    merge_rows[(tokens * heads,)](
        outs, *outs.stride()[:2], stats, *stats.stride()[:2], out, out.stride(0),
        ranks, triton.next_power_of_2(ranks), heads, dim, triton.next_power_of_2(dim), num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["outs_rank", "outs_row", "stats_rank", "stats_row", "out_token"])
def merge_rows(
    outs, outs_rank, outs_row, stats, stats_rank, stats_row, out, out_token,
    RANKS: tl.constexpr, RANK_BLOCK: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one token. The arguments after a tensor are its strides."""
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_BLOCK)
    ranks = tl.arange(0, RANK_BLOCK).to(tl.int64)
    stats += ranks * stats_rank + row * stats_row
    peaks, totals = tl.load(stats, ranks < RANKS, float("-inf")), tl.load(stats + 1, ranks < RANKS, 0.0)
    outs += ranks[:, None] * outs_rank + row * outs_row + channels[None, :]
    parts = tl.load(outs, (ranks < RANKS)[:, None] & (channels < DIM)[None, :], 0.0).to(tl.float32)
    weights = totals * tl.exp(peaks - tl.max(peaks))
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    out += row // HEADS * out_token + row % HEADS * DIM
    tl.store(out + channels, merged.to(out.dtype.element_ty), channels < DIM)
