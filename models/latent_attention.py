"""Multi-head latent attention, from a layer's input to its output projection."""

from collections.abc import Callable

import torch

from fmha_serve.backends.latent.query import LatentQuery, UpProjection
from fmha_serve.core.case import LayerSpec
from fmha_serve.core.mapping import Size, extent
from fmha_serve.kvcache.write import Destination, write_kv
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.families.deepseek import LatentModel
from fmha_serve.models.parts import Attention, load_norm, load_output
from fmha_serve.models.products.linear import Linear, Norm, load_linear
from fmha_serve.models.torch_ops import rms_norm

INNER_NORM_EPS = 1e-6
"""Of the norms of the two latents, whatever `rms_norm_eps` says."""


class LatentAttention:
    def __init__(self, config: LatentModel, weights: Weights, name: str, index: int, spec: LayerSpec) -> None:
        """`index` is the layer's number in the cache."""
        assert spec.latent
        sizes, hidden, rank = spec.latent, config.hidden_size, config.q_lora_rank
        heads = weights.ranks.mapping.heads(spec)
        self._index, self._num_heads, self._value_dim = index, len(heads), sizes.value_dim
        queries = heads * (sizes.key_dim + spec.head_dim - sizes.latent_dim)
        # The cached row comes last, where FP8 weights may end in part of a block. Every rank computes it.
        parts: dict[str, Size] = {
            "q_a_proj" if rank else "q_proj": rank or queries,
            "g_proj": heads * sizes.value_dim if config.has_output_gate else 0,
            "kv_a_proj_with_mqa": spec.head_dim,
        }
        self._widths = list(map(extent, parts.values()))
        self.down = load_linear(
            weights, {f"{name}.{part}": size for part, size in parts.items() if size}, hidden
        )
        self._query_up = None
        if rank:
            norm = load_norm(config, weights, f"{name}.q_a_layernorm", rank, eps=INNER_NORM_EPS)
            self._query_up = load_linear(weights, {f"{name}.q_b_proj": queries}, rank), norm
        self.output = load_output(config, weights, name, spec)
        self.kv_scales = weights.kv_scales(name)

        norm = load_norm(config, weights, f"{name}.kv_a_layernorm", sizes.latent_dim, eps=INNER_NORM_EPS)
        up = weights.read_matrix(
            {f"{name}.kv_b_proj": heads * (sizes.key_dim + sizes.value_dim)}, sizes.latent_dim
        )
        # A checkpoint's scale suits the latents as they are, and FP16 has too little range for small gains.
        is_movable = not self.kv_scales and weights.dtype != torch.float16
        moved = _powers_of_two(norm.weight) if is_movable else 1
        self._latent_norm = Norm(norm.weight / moved, norm.eps)
        by_head = (up.decode(weights.dtype) * moved).view(len(heads), -1, sizes.latent_dim)
        self._up = UpProjection.of(by_head, sizes.key_dim)
        self._rotate_and_write = _rotate_and_write_on(weights.device)

    def __call__(
        self, values: torch.Tensor, norm: Norm | None, turns: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        queries, gates, rows = self.down.normed(values, norm).split(self._widths, dim=1)
        if self._query_up:
            queries = self._expand_queries(queries, *self._query_up)
        heads = queries.unflatten(1, (self._num_heads, -1))
        self._rotate_and_write(heads, rows, turns, self._latent_norm, attention.destination(self._index))
        out = heads.new_empty(len(heads), self._num_heads, self._value_dim)
        mixed = attention.read_into(out, self._index, LatentQuery(heads, self._up)).flatten(1)
        return mixed.mul_(gates.sigmoid()) if gates.shape[1] else mixed

    def _expand_queries(self, latents: torch.Tensor, up: Linear, norm: Norm) -> torch.Tensor:
        return up.normed(latents.contiguous(), norm)


def _powers_of_two(gains: torch.Tensor) -> torch.Tensor:
    """What moves from the latent's norm to the up-projection, at no cost in rounding.

    Each channel is then cached with a gain of 1 to 2. It cannot pass 2 * sqrt(512), and seldom falls among
    FP8's subnormals, so an FP8 cache needs no calibration.
    """
    return torch.ldexp(torch.ones_like(gains), torch.frexp(gains.float()).exponent - 1).to(gains.dtype)


def rotate_and_write(
    heads: torch.Tensor, rows: torch.Tensor, turns: torch.Tensor, norm: Norm, destination: Destination
) -> None:
    """Caches `rows` [token, latent | rotary], with the latent normed and the rest turned.

    The last channels of `heads` [token, head, dim] turn in place. RoPE pairs adjacent channels here, and
    nothing turns if `turns` is empty.
    """
    latent_dim = len(norm.weight)
    latents, rotary = rms_norm(rows[:, :latent_dim], *norm), rows[:, None, latent_dim:]
    if turns.shape[1]:
        for part in (rotary, heads[..., -rotary.shape[2] :]):
            pairs = torch.complex(part[..., 0::2].float(), part[..., 1::2].float())
            part.copy_(torch.view_as_real(pairs * turns[:, None]).flatten(2))
    write_kv(*destination, torch.cat([latents[:, None], rotary], dim=2))


def _rotate_and_write_on(device: torch.device) -> Callable[..., None]:
    if device.type == "cpu":
        return rotate_and_write
    from fmha_serve.models.kernels import latent_write  # a CPU install has no Triton

    return latent_write.rotate_and_write
