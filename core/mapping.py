"""How a deployment is laid over ranks. Every shard is derived from here.

Ranks are numbered stage by stage. Within a stage, those that share a context come one after another:

    rank = (stage * tp + tp_rank) * cp + cp_rank
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

from fmha_serve.core.case import LayerKind, LayerSpec
from fmha_serve.core.errors import ConfigError


@dataclass(frozen=True)
class Share:
    """A rank's run of the `whole` heads, experts, layers or channels."""

    whole: int
    start: int
    stop: int

    @classmethod
    def of(cls, size: "Size") -> "Share":
        return size if isinstance(size, Share) else cls(size, 0, size)

    @classmethod
    def split(cls, whole: int, ways: int, index: int, unit: int = 1) -> "Share":
        """No cut falls inside a unit. If the units do not go evenly, the first shares have one more."""
        each, rest = divmod(-(-whole // unit), ways)
        start, stop = (min(whole, unit * (at * each + min(at, rest))) for at in (index, index + 1))
        return cls(whole, start, stop)

    def __len__(self) -> int:
        return self.stop - self.start

    def __mul__(self, width: int) -> "Share":
        """The same, counted in the channels of members that are so wide."""
        return Share(self.whole * width, self.start * width, self.stop * width)

    def in_runs_of(self, width: int) -> "Share":
        """The runs that it reaches into."""
        return Share(-(-self.whole // width), self.start // width, -(-self.stop // width))

    def cuts_a_run_of(self, width: int) -> bool:
        return bool(self.start % width or (self.stop % width and self.stop < self.whole))

    @property
    def is_whole(self) -> bool:
        return len(self) == self.whole

    @property
    def members(self) -> range:
        return range(self.start, self.stop)

    @property
    def as_slice(self) -> slice:
        return slice(self.start, self.stop)


Size = int | Share
"""An axis of a stored tensor. A number stands for all of it."""


def extent(size: Size) -> int:
    return size if isinstance(size, int) else len(size)


class Axis(StrEnum):
    """The ways in which ranks form groups."""

    TENSOR = "tensor"  # the same tokens and layers: their partial results are summed
    DATA = "data"  # other requests: their tokens meet only in the experts
    CONTEXT = "context"  # the same heads, and other pages of each request
    PIPELINE = "pipeline"  # the same place in each stage


@dataclass(frozen=True)
class Mapping:
    """A layout, as one of its ranks sees it. Make one with `of`."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    attention_dp: bool = False
    """The `tp` ranks keep all heads, and each has requests of its own."""

    moe_ep: int = 1
    rank: int = 0

    @classmethod
    def of(
        cls,
        tp: int = 1,
        pp: int = 1,
        cp: int = 1,
        *,
        attention_dp: bool = False,
        moe_tp: int | None = None,
        moe_ep: int | None = None,
    ) -> Self:
        """Rank 0's. Unless told otherwise, attention DP splits by expert, and attention TP by width."""
        ranks, attention_dp = tp * cp, attention_dp and tp > 1
        ep = moe_ep or (max(1, ranks // moe_tp) if moe_tp else ranks if attention_dp else 1)
        if (moe_tp or ranks // ep) * ep != ranks:
            stated = {"moe_tensor_parallel_size": moe_tp, "moe_expert_parallel_size": moe_ep}
            given = " and ".join(f"{key} is {value}" for key, value in stated.items() if value)
            raise ConfigError(
                f"{given}, but moe_tensor_parallel_size x moe_expert_parallel_size must equal "
                f"tensor_parallel_size x context_parallel_size, which is {ranks}. "
                "Change tensor_parallel_size (--tp_size), or give just one of the first two, "
                "as a divisor of that."
            )
        return cls(tp, pp, cp, attention_dp, ep)

    def at(self, rank: int) -> Self:
        return replace(self, rank=rank)

    @property
    def name(self) -> str:
        """Such as `tp4_moetp2_ep2` or `dep8`. It leaves out the split of the experts that is the default."""
        sizes = {"cp": self.cp, "pp": self.pp}
        if self.moe_ep != (self.stage_size if self.attention_dp else 1):
            sizes |= {"moetp": self.moe_tp, "ep": self.moe_ep}
        rest = "".join(f"_{key}{size}" for key, size in sizes.items() if size > 1)
        return f"{'dep' if self.attention_dp else 'tp'}{self.tp}{rest}"

    @property
    def world_size(self) -> int:
        return self.stage_size * self.pp

    @property
    def stage_size(self) -> int:
        return self.tp * self.cp

    @property
    def dp(self) -> int:
        return self.tp if self.attention_dp else 1

    @property
    def attention_tp(self) -> int:
        return self.tp // self.dp

    @property
    def moe_tp(self) -> int:
        return self.stage_size // self.moe_ep

    @property
    def stage(self) -> int:
        return self.rank // self.stage_size

    @property
    def dp_rank(self) -> int:
        return self.rank // self.cp % self.dp

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.pp - 1

    def group(self, axis: Axis) -> tuple[int, ...]:
        """This rank's group, in rising order."""
        key = self._key(axis)
        return tuple(rank for rank in range(self.world_size) if self.at(rank)._key(axis) == key)

    def groups(self, axis: Axis) -> list[tuple[int, ...]]:
        """Every rank is in one of them."""
        return list(dict.fromkeys(self.at(rank).group(axis) for rank in range(self.world_size)))

    def _key(self, axis: Axis) -> object:
        return {
            Axis.TENSOR: (self.stage, self.dp_rank),
            Axis.DATA: (self.stage, self.rank % self._tensor_size),
            Axis.CONTEXT: self.rank // self.cp,
            Axis.PIPELINE: self.rank % self.stage_size,
        }[axis]

    @property
    def _tensor_size(self) -> int:
        return self.attention_tp * self.cp

    def layers(self, count: int) -> Share:
        return Share.split(count, self.pp, self.stage)

    def layer(self, spec: LayerSpec) -> LayerSpec:
        """A whole layer, with only the heads that this rank attends with. Raises `ConfigError`."""
        return replace(spec, num_heads=len(self.heads(spec)), num_kv_heads=len(self.kv_heads(spec)))

    def heads(self, spec: LayerSpec) -> Share:
        return Share.split(spec.num_heads, *self._head_split(spec))

    def kv_heads(self, spec: LayerSpec) -> Share:
        """Those of its query heads. Where there are fewer than ranks, several ranks hold the same."""
        heads = self.heads(spec)
        return Share(spec.num_kv_heads, heads.start // spec.group_size, -(-heads.stop // spec.group_size))

    def merged_heads(self, spec: LayerSpec) -> Share:
        """Those of its heads whose results it projects. Ranks that share a context each take a part."""
        return self.columns(spec.num_heads)

    def columns(self, width: int, unit: int = 1) -> Share:
        """Of a dense product whose parts the TENSOR group sums."""
        return Share.split(width, self._tensor_size, self.rank % self._tensor_size, unit)

    def experts(self, count: int) -> Share:
        return Share.split(count, self.moe_ep, self.rank % self.moe_ep)

    def expert_columns(self, width: int, unit: int = 1) -> Share:
        return Share.split(width, self.moe_tp, self.rank % self.stage_size // self.moe_ep, unit)

    def _head_split(self, spec: LayerSpec) -> tuple[int, int]:
        """Into how many parts, and which is this rank's. A recurrent state has no pages to share out."""
        sharers = 1 if spec.kind is LayerKind.RECURRENT else self.cp

        def splits(ranks: int) -> bool:
            ways = ranks * self.cp // sharers
            return not spec.num_heads % (ranks * self.cp) and 0 in (
                spec.num_kv_heads % ways,
                ways % spec.num_kv_heads,
            )

        if not splits(self.attention_tp):
            heads = f"the {spec.role} model's {spec.num_heads} query and {spec.num_kv_heads} KV heads"
            if not splits(1):
                raise ConfigError(
                    f"context_parallel_size is {self.cp}, but {heads} do not split that way. "
                    f"Use a size that divides {spec.num_heads}."
                )
            sizes = ", ".join(str(ranks) for ranks in range(1, spec.num_heads + 1) if splits(ranks))
            raise ConfigError(
                f"tensor_parallel_size is {self.tp}, but {heads} do not split that way. "
                f"Use one of {sizes}, or --enable_attention_dp."
            )
        return self._tensor_size // sharers, self.rank % self._tensor_size // sharers
