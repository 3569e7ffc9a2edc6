"""Stand in for the compiled MLA kernels of Blackwell and Rubin, underneath FlashInfer's real Python code.

As in `trtllm_gen_double`, each checks what FlashInfer's source requires of its arguments, and computes
attention from them alone. Rows that the real kernels leave undefined become NaN.
"""

import math
from importlib import import_module
from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.backends.trtllm_gen_double import BF16, FP8, NUM_SMS, UNUSED, bind, check_dense, check_lengths

SIZES = {(128, 128), (192, 128), (256, 256)}


def attend(query, keys, values, scale, causal):
    """All are [token, head or 1, dim]. Gives the outputs, and the natural log sums [token, head]."""
    logits = query.float().transpose(0, 1) @ keys.float().permute(1, 2, 0) * scale
    if causal:
        assert len(query) <= len(keys)
        logits += torch.full(logits.shape[1:], -torch.inf).triu(len(keys) - len(query) + 1)
    return (logits.softmax(-1) @ values.float().transpose(0, 1)).transpose(0, 1), logits.logsumexp(-1).T


def attend_to_pages(query, cache, table, kv_lens, scale, out_scale, out):
    """`query` and `out` are [request, token, head, dim], and `cache` [page, token, dim]."""
    assert (query.dtype, cache.dtype, out.dtype) in {(BF16, BF16, BF16), (FP8, FP8, BF16)}, "no such kernel"
    assert (query.shape[3], cache.shape[2], out.shape[3]) == (576, 576, 512) and out.is_contiguous()
    log_sums = torch.empty(out.shape[:3])
    for request, kv_len in enumerate(kv_lens.tolist()):
        rows = cache[table[request, : -(-kv_len // cache.shape[1])]].flatten(0, 1)[:kv_len, None]
        mixed, log_sums[request] = attend(query[request], rows, rows[..., :512], scale, causal=True)
        out[request] = mixed * out_scale
    return log_sums


def attend_to_ragged(query, keys, values, starts, scale, causal, out, log2_sums):
    assert (query.shape[2], values.shape[2]) in SIZES and query.dtype == keys.dtype == values.dtype == BF16
    check_dense(query, query.shape, BF16, "query")
    check_dense(out, (*query.shape[:2], values.shape[2]), BF16, "out")
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (query, keys, values, out)), "TMA needs alignment"
    for each, total in zip(starts, (len(query), len(keys)), strict=True):
        check_dense(each, starts[0].shape, torch.int32, "the starts")
        assert (each[0], each[-1]) == (0, total)
    for spans in zip(*(pairwise(each.tolist()) for each in starts), strict=True):
        tokens, seen = (slice(*span) for span in spans)
        mixed, log_sums = torch.nan, torch.nan
        if seen.start < seen.stop:
            mixed, log_sums = attend(query[tokens], keys[seen], values[seen], scale, causal)
        out[tokens] = mixed
        if log2_sums is not None:
            log2_sums[tokens] = log_sums / math.log(2)


def check_workspace(call, split_bytes):
    sums = 8 * call.query.shape[1] * call.batch_size * math.ceil(call.max_q_len / 256) * 256 + 2**20
    needed = split_bytes + (call.lse is not None) * sums
    assert needed <= call.workspace_size <= call.workspace_buffer.nbytes, "the workspace is too small"


def install_trtllm_gen(monkeypatch):
    """Gives the list that receives each launch's arguments."""
    from flashinfer import prefill
    from flashinfer.mla import _core
    from flashinfer.mla._batch_mla._backends import trtllm_gen_backend

    calls = []
    unused = {name: value for name, value in UNUSED.items() if name not in ("is_causal", "lse_scale")}
    unused |= {"window_left": -1, "attention_sinks": None}

    def decode(*values):
        calls.append(call := bind("trtllm_paged_attention_decode", values, unused))
        check_lengths(call)
        check_workspace(call, NUM_SMS * 128 * (8 + 2 * 512))
        counters = call.multi_ctas_kv_counter_buffer
        assert counters.nbytes >= 4 * max(call.batch_size * call.query.shape[1], NUM_SMS)
        assert call.value_cache is call.key_cache and call.query.is_contiguous() and not counters.any()
        query, cache = call.query.unflatten(0, (call.batch_size, -1)), call.key_cache[:, 0]
        scales = call.bmm1_scale, call.bmm2_scale
        log_sums = attend_to_pages(query, cache, call.block_tables, call.seq_lens, *scales, call.out)
        if call.lse is not None:
            call.lse.copy_(log_sums.flatten(0, 1) / math.log(2) * call.lse_scale)

    def ragged(*values):
        calls.append(call := bind("trtllm_ragged_attention", values, unused))
        check_workspace(call, 0)
        check_dense(call.seq_lens, (call.batch_size,), torch.int32, "seq_lens")
        starts = call.cum_seq_lens_q, call.cum_seq_lens_kv
        assert torch.equal(starts[1].diff(), call.seq_lens) and call.seq_lens.min() > 0
        assert starts[0].diff().max() <= call.max_q_len and call.seq_lens.max() <= call.max_kv_len
        assert call.bmm2_scale == 1
        tensors = call.query, call.key, call.value
        attend_to_ragged(*tensors, starts, call.bmm1_scale, call.is_causal, call.out, call.lse)

    launcher = SimpleNamespace(trtllm_paged_attention_decode=decode, trtllm_ragged_attention=ragged)
    for module in (prefill, trtllm_gen_backend):
        monkeypatch.setattr(module, "get_trtllm_gen_fmha_module", lambda: launcher)
    for module in (prefill, _core):
        monkeypatch.setattr(module, "get_device_sm_count", lambda device: NUM_SMS)
    card = SimpleNamespace(multi_processor_count=NUM_SMS)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    return calls


def install_prims_ts(monkeypatch):
    """Choosing and compiling a kernel need the GPU. Gives the list that receives what would be compiled."""
    variants = "flashinfer.attention.prims_ts.variants"
    decoding, context = (import_module(f"{variants}.{name}") for name in ("mla_decode", "context"))
    compiled = []

    def compile_decode(spec):
        def kernel(latent, rotary, latents, rotaries, table, out, log2_sums, _, __, kv_lens, *rest):
            starts, sparse_inputs, scale, out_scale, _, query_len, rank = rest
            query = torch.cat([part.permute(3, 2, 0, 1) for part in (latent, rotary)], dim=3)
            assert (starts, sparse_inputs, rank, spec.mask_type) == (None, None, 0, "causal")
            assert query.shape[:3] == (spec.batch_size, query_len, spec.num_heads), "not the planned shape"
            check_dense(kv_lens, (spec.batch_size,), torch.int32, "seq_lens_kv")
            assert kv_lens.max() <= spec.max_kv_len <= len(table) * latents.shape[0]
            cache = torch.cat([part.permute(2, 0, 1) for part in (latents, rotaries)], dim=2)
            sums = attend_to_pages(query, cache, table.T, kv_lens, scale, out_scale, out.permute(3, 2, 0, 1))
            log2_sums.copy_(sums.permute(2, 1, 0) / math.log(2))

        compiled.append(("decode", spec.batch_size))
        return kernel

    def choose_decode(device, batch_size, num_heads, latent, rotary, page_size, max_kv_len, *rest):
        shape = {"batch_size": batch_size, "num_heads": num_heads, "max_kv_len": max_kv_len}
        return SimpleNamespace(**shape, mask_type=rest[3], policy=(), kernel_workspace_bytes=0, split_kv=1)

    def compile_context(geometry):
        def kernel(query, keys, values, out, _, log2_sums, sinks, scale, out_scale, *rest):
            starts, (max_query_len, max_kv_len) = rest[:2], rest[-2:]
            context.validation.validate_value_layout(values)
            assert keys.is_contiguous() and (sinks, out_scale) == (None, 1) and geometry.packed_query
            assert len(starts[0]) == geometry.batch_size + 1, "not the planned number of requests"
            assert starts[0].diff().max() <= max_query_len and starts[1].diff().max() <= max_kv_len
            causal = geometry.mask_type == "causal"
            attend_to_ragged(query, keys, values, starts, scale, causal, out, log2_sums)

        compiled.append(("context", geometry.mask_type))
        return kernel, ()

    def on_cpu(device):
        return torch.device("cpu"), 0

    monkeypatch.setattr(decoding, "resolve_cuda_device", on_cpu)
    monkeypatch.setattr(decoding, "validate_runtime_device", lambda device: None)
    monkeypatch.setattr(decoding, "validate_softmax_rescale_threshold_log2", lambda value, q_dtype: value)
    monkeypatch.setattr(decoding, "resolve_mla_decode_launch_spec", choose_decode)
    monkeypatch.setattr(decoding, "cached_mla_decode_compile_spec", lambda spec, **options: spec)
    monkeypatch.setattr(decoding, "get_compiled_mla_decode", compile_decode)
    monkeypatch.setattr(context.geometry, "resolve_context_device", on_cpu)
    monkeypatch.setattr(context, "context_compile_spec", lambda geometry, **options: geometry)
    monkeypatch.setattr(context, "get_compiled_context", compile_context)
    return compiled
