"""Workloads for one attention call, written as `16x8k`, `16x8k:q4`, `1x30k+2k` or `64x512:shared16k`."""

import random
import re
from dataclasses import dataclass
from typing import NamedTuple

from fmha_serve.backends.latent.library import expanded_sizes
from fmha_serve.core.case import (
    PAGE_SIZES,
    AttentionCase,
    BlockSparsity,
    Dtype,
    LatentHeads,
    LayerKind,
    LayerSpec,
    Phase,
)
from fmha_serve.core.device import Device
from fmha_serve.core.errors import ConfigError

GRAMMAR = (
    "REQUESTSxKEYS decodes (16x8k), and :qN verifies N tokens of those keys (16x8k:q4). "
    "REQUESTSxCACHED+NEW prefills (8x0+1k). Commas join lengths into one batch (1x128k,255x200), "
    "and :sharedN puts N more keys, on the same pages, in front of every request (64x512:shared16k)."
)

_NUMBER = r"(\d{1,9}k?)"


@dataclass(frozen=True)
class Cell:
    text: str
    layer: LayerSpec
    page_size: int
    phase: Phase
    requests: tuple[tuple[int, int], ...]
    """Each request's cached and new tokens."""

    shared_len: int = 0

    @classmethod
    def parse(cls, text: str, layer: LayerSpec, page_size: int) -> "Cell":
        whole = re.fullmatch(rf"([^:]+)(?::q{_NUMBER})?(?::shared{_NUMBER})?", text)
        runs = (
            [re.fullmatch(rf"(\d{{1,5}})x{_NUMBER}(?:\+{_NUMBER})?", run) for run in whole[1].split(",")]
            if whole
            else []
        )
        if not whole or not all(runs):
            raise ConfigError(f"{text!r} is not a cell. {GRAMMAR}")
        query_len, shared_len = _count(whole[2] or "1"), _count(whole[3] or "0")
        prefills = any(run and run[3] for run in runs)
        requests = []
        for run in filter(None, runs):
            keys = shared_len + _count(run[2])
            requests += [(keys, _count(run[3] or "0")) if prefills else (keys - query_len, query_len)] * int(
                run[1]
            )
        if (
            not requests
            or (prefills and whole[2])
            or any(cached < shared_len or new < 1 for cached, new in requests)
        ):
            raise ConfigError(
                f"{text!r} has a request with no new token or too few keys, or mixes phases. {GRAMMAR}"
            )
        phase = Phase.PREFILL if prefills else Phase.DECODE if query_len == 1 else Phase.VERIFY
        return cls(text, layer, page_size, phase, tuple(requests), shared_len)

    def case(self, kv_dtype: Dtype, device: Device) -> AttentionCase:
        query_len = 1 if self.phase is Phase.PREFILL else self.requests[0][1]
        return AttentionCase(self.layer, self.phase, self.page_size, kv_dtype, device, query_len)

    @property
    def keys_read(self) -> int:
        """The cached tokens that any kernel must read, with shared ones counted once."""
        window = self.layer.window
        if window:
            return sum(min(cached, window - 1) + new for cached, new in self.requests)
        return self.shared_len + sum(cached + new - self.shared_len for cached, new in self.requests)

    @property
    def visible_pairs(self) -> int:
        """Of a new token and a key that causality and the window let it see."""
        pairs = 0
        for cached, new in self.requests:
            # New tokens see one more key each, until they see a whole window.
            window = self.layer.window or cached + new
            growing = max(0, min(new, window - cached))
            pairs += growing * cached + growing * (growing + 1) // 2 + (new - growing) * window
        return pairs

    def __str__(self) -> str:
        layer = self.layer
        window = f", window {layer.window}" if layer.window else ""
        heads = f"{layer.num_heads}/{layer.num_kv_heads}x{layer.head_dim}"
        if layer.latent:
            heads = "{}x{}/{}".format(layer.num_heads, *expanded_sizes(layer))
        kind = "" if layer.kind is LayerKind.GQA else f"{layer.kind} "
        index_dtype = layer.sparsity and layer.sparsity.index_dtype
        index = f", {index_dtype} index" if index_dtype else ""
        return f"{kind}{heads}, page {self.page_size}{window}{index}: {self.text}"


def _count(text: str) -> int:
    return int(text.removesuffix("k")) * (1024 if text.endswith("k") else 1)


def latent_layer(heads: int, key_dim: int = 192, value_dim: int = 128) -> LayerSpec:
    """With DeepSeek's cache. The sizes are those of an expanded head, its rotary part included."""
    sizes = LatentHeads(512, key_dim - 64, value_dim)
    return LayerSpec(heads, 1, 576, kind=LayerKind.MLA, scale=key_dim**-0.5, latent=sizes)


class Suite(NamedTuple):
    layer: LayerSpec
    page_size: int
    cells: str
    kv_dtypes: tuple[Dtype, ...] = (Dtype.BF16, Dtype.FP8, Dtype.NVFP4)


_SPARSE = LayerSpec(64, 4, 128, kind=LayerKind.SPARSE, sparsity=BlockSparsity(128, 128, top_blocks=16))

# The cells whose figures the docs give. The first suite of each kind has its default shape and KV dtypes.
SUITES = (
    Suite(
        LayerSpec(32, 8, 128),
        32,
        "1x32k 16x8k 64x4k 256x1k 16x8k:q4 1x128k,255x200 64x512:shared16k 8x0+1k 1x0+8k 1x30k+2k",
    ),
    Suite(LayerSpec(16, 1, 128), 128, "1x165000 32x16k 1x165000:q4 32x16k:q4"),
    Suite(_SPARSE, 128, "32x64k 1x165000 32x64k:q4 1x165000:q4 1x0+64k 1x160k+4k 8x0+1k"),
    Suite(latent_layer(16), 64, "32x8k 1x128k 1x0+8k 1x30k+2k", (Dtype.BF16, Dtype.FP8)),
    Suite(latent_layer(128), 64, "32x8k 128x4k 8x0+1k 1x0+4k 1x14k+2k"),
    Suite(latent_layer(12), 64, "32x8k:q6"),
    Suite(latent_layer(16, 128, 128), 64, "1x0+8k"),
    Suite(latent_layer(16, 256, 256), 64, "1x0+8k"),
    Suite(
        LayerSpec(32, 32, 128, kind=LayerKind.RECURRENT, conv_taps=4), 64, "1x1k 64x1k 1x0+8k", (Dtype.BF16,)
    ),
)


def random_cells(count: int, seed: int) -> list[Cell]:
    """Shapes that nobody tuned to: log-uniform counts and lengths, in at most 2 GiB of BF16."""
    draw = random.Random(seed)
    cells: list[Cell] = []
    while len(cells) < count:
        kv_heads, group = draw.choice((1, 2, 4, 8)), draw.choice((1, 3, 4, 5, 8, 16))
        window = draw.choice((None, None, None, 128, 4096))
        layer = LayerSpec(kv_heads * group, kv_heads, draw.choice((64, 128, 256)), window=window)
        requests, keys, new = (
            round(512 ** draw.random()),
            round(100 * 2000 ** draw.random()),
            round(16 * 256 ** draw.random()),
        )
        shorter = f",{requests // 2}x{max(100, keys // 3)}" if requests > 1 else ""
        decode = f"{requests - requests // 2}x{keys}{shorter}"
        prefill = f"{min(requests, 8192 // new)}x{draw.choice((0, keys))}+{new}"
        cell = Cell.parse(
            draw.choice((decode, decode, f"{decode}:q4", prefill)), layer, draw.choice(PAGE_SIZES)
        )
        flops = 4 * cell.visible_pairs * layer.num_heads * layer.head_dim
        if sum(map(sum, cell.requests)) * kv_heads * layer.head_dim * 4 <= 2 << 30 and flops < 2e12:
            cells.append(cell)
    return cells
