"""Stands in for trtllm-gen's compiled launcher, underneath FlashInfer's real Python functions.

It names its arguments from the launcher's C++ source in the installed package, checks what that source
and FlashInfer's documentation require of them, and computes attention from them alone. It rounds the
output, but not what the cubins round inside: the softmax weights, and NVFP4 values on their way to FP8.
"""

import math
import re
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.backends.reference import E2M1

NUM_SMS = 148
BF16, FP16, FP8, NVFP4 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.uint8

# (query, cache, output). The list of cubins is a download, so these are the ones that FlashInfer tests.
CONTEXT_DTYPES = {
    (BF16, BF16, BF16), (FP16, FP16, FP16),
    (FP8, FP8, BF16), (FP8, FP8, FP16), (FP8, FP8, FP8), (FP8, NVFP4, FP8),
}  # fmt: skip
DECODE_DTYPES = CONTEXT_DTYPES | {(BF16, FP8, BF16), (FP16, FP8, FP16)}

PYTHON_TYPES = {
    "TensorView": torch.Tensor,
    "int64_t": int,
    "bool": bool,
    "float": float,
    "double": (int, float),
    "Variant<double, ffi::Tensor>": float,
}

# What the double does not compute must be switched off.
UNUSED = {
    "out_scale_factor": None,
    "skip_softmax_threshold_scale_factor": None,
    "uses_shared_paged_kv_idx": True,
    "use_fp16_softmax": None,
    "uses_spcompress": None,
    "variable_window_token_starts": None,
    "is_causal": True,
    "sparse_mla_top_k": 0,
    "enable_block_sparse_attention": False,
    "lse_scale": 1.0,
}


def install(monkeypatch):
    """Gives the list that receives each launch, as a function that repeats it."""
    from flashinfer import decode, prefill

    launches = []

    def launch(entry, *values):
        launches.append(partial(run, bind(f"trtllm_paged_attention_{entry}", values)))
        launches[-1]()

    launcher = SimpleNamespace(
        trtllm_paged_attention_context=partial(launch, "context"),
        trtllm_paged_attention_decode=partial(launch, "decode"),
    )
    for module in (decode, prefill):
        monkeypatch.setattr(module, "get_trtllm_gen_fmha_module", lambda: launcher)
        monkeypatch.setattr(module, "get_device_sm_count", lambda device: NUM_SMS)
    card = SimpleNamespace(multi_processor_count=NUM_SMS)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    return launches


@cache
def parameters(function):
    """The C++ type and the name of each parameter of a launcher."""
    import flashinfer

    source = (Path(flashinfer.__file__).parent / "data/csrc/trtllm_fmha_kernel_launcher.cu").read_text()
    declaration = re.search(rf"void {function}\((.*?)\) {{", source, re.DOTALL)[1]
    return re.findall(r"(\w+(?:<[^>]*>)?)\s+(\w+)", declaration)


def bind(function, values, unused=UNUSED):
    call = SimpleNamespace(is_context=function.endswith("context"))
    for (kind, name), value in zip(parameters(function), values, strict=True):
        optional = re.fullmatch(r"Optional<(.*)>", kind)
        if not (optional and value is None):
            assert isinstance(value, PYTHON_TYPES[optional[1] if optional else kind]), f"{name} is no {kind}"
        assert name not in unused or value == unused[name], f"{name} is not modelled"
        setattr(call, name, value)
    return call


def run(call):
    check_tensors(call)
    starts = check_lengths(call)
    check_scratch(call)
    for request, kv_len in enumerate(call.seq_lens.tolist()):
        tokens = slice(*starts[request : request + 2])
        out, log_sums = attend(call, call.query[tokens], call.block_tables[request], kv_len)
        largest = torch.finfo(call.out.dtype).max
        call.out[tokens] = out.clamp(-largest, largest).to(call.out.dtype)
        if call.lse is not None:
            strides = (call.lse_stride_tokens, call.lse_stride_heads)
            call.lse.as_strided(call.query.shape[:2], strides)[tokens] = log_sums / math.log(2)


def check_dense(tensor, shape, dtype, name):
    """The launcher takes these as bare pointers, so it would misread any other without an error."""
    assert (tensor.shape, tensor.dtype) == (shape, dtype) and tensor.is_contiguous(), f"{name} is misread"


def check_tensors(call):
    query, keys, values = call.query, call.key_cache, call.value_cache
    _, num_heads, head_dim = query.shape
    num_pages, num_kv_heads, page_size, width = keys.shape
    is_nvfp4 = keys.dtype == NVFP4
    dtypes = (query.dtype, keys.dtype, call.out.dtype)
    assert dtypes in (CONTEXT_DTYPES if call.is_context else DECODE_DTYPES), f"no cubin for {dtypes}"
    assert head_dim in ((128, 256) if is_nvfp4 else (64, 128, 256)), "no cubin for this head size"
    assert page_size >= 16 and page_size.bit_count() == 1, "no cubin for this page size"
    assert width * (2 if is_nvfp4 else 1) == head_dim and num_heads % num_kv_heads == 0
    assert (values.shape, values.stride(), values.dtype) == (keys.shape, keys.stride(), keys.dtype)
    check_dense(call.out, query.shape, call.out.dtype, "out")
    if call.attention_sinks is not None:
        check_dense(call.attention_sinks, (num_heads,), torch.float32, "sinks")
    for tensor in (query, keys, values, call.out):
        offsets = [tensor.data_ptr(), *(step * tensor.element_size() for step in tensor.stride()[:-1])]
        assert tensor.stride(-1) == 1 and all(at % 16 == 0 for at in offsets), "TMA needs 16-byte alignment"
    for scales in (call.key_block_scales, call.value_block_scales):
        assert (scales is not None) == is_nvfp4
        if is_nvfp4:
            assert len(scales) == num_pages and scales.data_ptr() % 16 == 0
            check_dense(scales[0], (num_kv_heads, page_size, head_dim // 16), FP8, "a page of block scales")
    if not call.is_context:
        narrow = (query.dtype, keys.dtype) == (FP16, FP8) or (is_nvfp4 and call.max_q_len == 1)
        assert num_heads % min(num_heads // num_kv_heads, 16 if narrow else 128) == 0, "heads do not tile"


def check_lengths(call):
    """Gives where each request's queries start."""
    count, table, page_size = call.batch_size, call.block_tables, call.key_cache.shape[2]
    check_dense(call.seq_lens, (count,), torch.int32, "seq_lens")
    check_dense(table, (count, table.shape[1]), torch.int32, "block_tables")
    if call.is_context:
        check_dense(call.cum_seq_lens_q, (count + 1,), torch.int32, "cum_seq_lens_q")
        check_dense(call.cum_seq_lens_kv, (count + 1,), torch.int32, "cum_seq_lens_kv")
        assert call.cum_seq_lens_kv.tolist() == [0, *call.seq_lens.cumsum(0).tolist()]
        starts = call.cum_seq_lens_q
    else:
        assert call.cum_seq_lens_q is None
        starts = torch.arange(count + 1) * call.max_q_len
    assert (starts[0], starts[-1]) == (0, len(call.query))
    query_lens = starts.diff()
    assert query_lens.min() >= 1 and query_lens.max() <= call.max_q_len, "max_q_len is no bound"
    assert (query_lens <= call.seq_lens).all()
    assert call.seq_lens.max() <= call.max_kv_len <= table.shape[1] * page_size, "max_kv_len is no bound"
    assert table.min() >= 0 and table.max() < len(call.key_cache), "the table names a page outside the pool"
    return starts.tolist()


def check_scratch(call):
    _, num_heads, head_dim = call.query.shape
    workspace, counters = call.workspace_buffer, call.multi_ctas_kv_counter_buffer
    needed = 0 if call.is_context else NUM_SMS * 128 * (8 + 2 * head_dim)
    if call.lse is not None:
        needed += 8 * num_heads * call.batch_size * math.ceil(call.max_q_len / 256) * 256 + 2**20
    assert needed <= call.workspace_size <= workspace.nbytes, "the workspace is too small"
    workspace.view(torch.uint8)[:needed] = 0xFF  # so that anything else that lives there is spoilt
    assert counters.nbytes >= 4 * max(call.batch_size * num_heads, NUM_SMS)
    assert not counters.any(), "the counters must start at zero"


def read_pages(data, block_scales, page_ids, interleaved):
    """Whole pages as FP64 [head, token, dim]."""
    pages = data[page_ids]
    if block_scales is not None:
        scales = block_scales[page_ids].double()
        if interleaved:  # runs of four tokens, each stored as [block, token]
            scales = scales.view(*scales.shape[:2], -1, scales.shape[3], 4).mT.reshape(scales.shape)
        codes = torch.stack([pages & 15, pages >> 4], dim=-1).flatten(-2)
        pages = torch.tensor(E2M1)[codes.long()] * scales.repeat_interleave(16, dim=-1)
    return pages.double().transpose(0, 1).flatten(1, 2)


def attend(call, query, table_row, kv_len):
    """One request. The last page's tail is weighed by zero, so NaN there spreads, as on the device."""
    page_ids = table_row[: math.ceil(kv_len / call.key_cache.shape[2])].long()
    keys = read_pages(call.key_cache, call.key_block_scales, page_ids, interleaved=False)
    values = read_pages(call.value_cache, call.value_block_scales, page_ids, interleaved=True)
    distance = torch.arange(kv_len - len(query), kv_len)[:, None] - torch.arange(keys.shape[1])
    hidden = (distance < 0) | (distance > (call.window_left if call.window_left >= 0 else kv_len))
    logits = torch.einsum("thgd,hkd->thgk", query.double().unflatten(1, (len(keys), -1)), keys)
    logits = (logits * call.bmm1_scale).masked_fill_(hidden[:, None, None], -torch.inf)
    log_sums = logits.logsumexp(-1, keepdim=True)
    if call.attention_sinks is not None:
        log_sums = torch.logaddexp(log_sums, call.attention_sinks.double().view(len(keys), -1, 1))
    out = torch.einsum("thgk,hkd->thgd", logits.sub_(log_sums).exp_(), values) * call.bmm2_scale
    return out.flatten(1, 2), log_sums.flatten(1)
