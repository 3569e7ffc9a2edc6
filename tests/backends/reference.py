"""Attention and the cache formats, stated from their definitions, with no code of the product."""

import torch

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def cached_values(side, page_ids, length):
    """What a request's pages hold, as FP32 [token, head, dim]."""
    data = torch.stack([side.data[page] for page in page_ids])
    if side.block_scales is None:
        values = data.float()
    else:
        nibbles = torch.stack([data % 16, data // 16], dim=-1).flatten(-2)
        values = torch.tensor(E2M1, device=data.device)[nibbles.long()]
        scales = torch.stack([side.block_scales[page] for page in page_ids]).float()
        tokens, blocks = scales.shape[2:]
        if side.scale_order == "interleaved":
            offsets = [t // 4 * 4 * blocks + 4 * s + t % 4 for t in range(tokens) for s in range(blocks)]
            scales = scales.flatten(2)[:, :, offsets].view_as(scales)
        values = values * scales.repeat_interleave(16, dim=-1)
    return values.transpose(1, 2).flatten(0, 1)[:length] * side.scale


def attention(query, keys, values, window=None, sinks=None, soft_cap=None):
    """Outputs [token, head, dim] and log sums [token, head] for queries that are the last of their keys."""
    new, heads, dim = query.shape
    key_at = torch.arange(len(keys), device=query.device)
    query_at = key_at[len(keys) - new :, None]
    visible = (key_at <= query_at) & (key_at > query_at - (window or len(keys)))
    outputs, log_sums = [], []
    for head in range(heads):
        kv_head = head // (heads // keys.shape[1])
        logits = query[:, head].float() @ keys[:, kv_head].T / dim**0.5
        if soft_cap:
            logits = soft_cap * torch.tanh(logits / soft_cap)
        logits = logits.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            logits = torch.cat([logits, sinks[head].expand(new, 1)], dim=1)
        outputs.append(logits.softmax(-1)[:, : len(keys)] @ values[:, kv_head])
        log_sums.append(logits.logsumexp(-1))
    return torch.stack(outputs, dim=1), torch.stack(log_sums, dim=1)


def worst_row_error(out, expected):
    """The largest, over tokens, of max|out - expected| / max|expected|. NaN counts as infinite."""
    errors = (out.float() - expected).flatten(1).abs().amax(1) / expected.flatten(1).abs().amax(1)
    return float(errors.nan_to_num(torch.inf).max())


def relative_l2(out, expected):
    return float(((out.float() - expected).norm() / expected.norm()).nan_to_num(torch.inf))
