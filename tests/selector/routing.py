"""Sets a cache up through the real selector, as a deployment does."""

from fmha_serve.core.case import Dtype, LayerSpec
from fmha_serve.kvcache.manager import CachedLayer, KVCacheManager
from fmha_serve.selector.selector import Selector

LLAMA = LayerSpec(32, 8, 128)
TRTLLM_GEN, XQA, FA3, FA2 = (f"flashinfer_{name}" for name in ("trtllm_gen", "xqa", "fa3", "fa2"))


def set_up(chain, device, specs=(LLAMA,), kv_dtype=Dtype.BF16, page_size=32, draft_len=3):
    layers = [CachedLayer(index, spec, kv_dtype) for index, spec in enumerate(specs)]
    return KVCacheManager(layers, page_size, device, Selector(chain), draft_len)


def served_by(manager):
    """The libraries of each distinct layer's prefill, decode and verify."""
    return [route.library for route in manager.routes.routes]
