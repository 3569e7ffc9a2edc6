"""The grammar of `TLLM_FMHA_LIBS`: an exact list, or `+name` and `-name` changes to the default."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fmha_serve.core.errors import ConfigError, did_you_mean

VARIABLE = "TLLM_FMHA_LIBS"

ALIASES = {
    "fallback": ("native",),
    # The specialised kernels come before fa2, which takes nearly everything.
    "flashinfer": (
        "flashinfer_trtllm_gen",
        "flashinfer_xqa",
        "flashinfer_fa3",
        "flashinfer_fa2",
        "flashinfer_mla",
    ),
}

UPSTREAM_ONLY = frozenset({
    "beam_shared_prefix", "cute_dsl_mla", "flashinfer_sparse_mla", "fp4_mla", "gqa_decode", "gqa_kv_replica",
    "gqa_kv_replica_fused", "gqa_segmented", "gqa_split_kv", "msa_sparse_gqa", "prims_ts_block_sparse",
    "prims_ts_dsa_sparse_mla", "prims_ts_sparse_mla", "sampling_shared_prefix", "triton_custom_mask",
})  # fmt: skip
"""TensorRT-LLM's libraries. A deployment that names one keeps starting, but it serves nothing."""


@dataclass(frozen=True)
class Chain:
    front: tuple[str, ...] = ()
    """The libraries that are asked first, in order."""

    is_exact: bool = False
    """No others are asked."""

    removed: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    """Names that only TensorRT-LLM has."""

    def order(self, default: Sequence[str]) -> tuple[str, ...]:
        rest = () if self.is_exact else (name for name in default if name not in self.removed)
        return tuple(dict.fromkeys((*self.front, *rest)))

    def __str__(self) -> str:
        """A value of the variable that gives this order. Empty for the default."""
        if self.is_exact:
            return ",".join(self.front)
        return ",".join([*(f"+{name}" for name in self.front), *(f"-{name}" for name in self.removed)])


def parse_chain(text: str | None, known: Collection[str]) -> Chain:
    items = [item for part in (text or "").split(",") if (item := part.strip())]
    signed = [item[0] in "+-" for item in items]
    if any(signed) and not all(signed):
        raise ConfigError(
            f"{VARIABLE}={text!r} mixes an exact list with changes. Give either only names "
            "(native,sdpa) or only changes to the default order (+sdpa,-native)."
        )
    wanted: dict[str, bool] = {}
    ignored: dict[str, None] = {}
    for item in items:
        name = item[1:].strip() if item[0] in "+-" else item
        if not name:
            raise ConfigError(f"{VARIABLE}={text!r} has a {item!r} with no library after it.")
        if name in known or name in ALIASES:
            wanted.update(dict.fromkeys(ALIASES.get(name, (name,)), item[0] != "-"))  # the last sign wins
        elif name in UPSTREAM_ONLY:
            ignored[name] = None
        else:
            names = [*known, *ALIASES]
            raise ConfigError(
                f"{VARIABLE} names the unknown library {name!r}."
                f"{did_you_mean(name, [*names, *UPSTREAM_ONLY])} The libraries are: {', '.join(names)}."
            )
    return Chain(
        front=tuple(name for name in wanted if wanted[name]),
        is_exact=bool(items) and not any(signed),
        removed=tuple(name for name in wanted if not wanted[name]),
        ignored=tuple(ignored),
    )
