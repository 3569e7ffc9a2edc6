"""How a family describes the feed-forward half of a layer. Plain data: `check` loads it without torch.

Names are those of the checkpoint's modules. A part's `name` follows the layer's, and the names inside it
follow the part's.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fmha_serve.core.errors import ConfigError


@dataclass(frozen=True)
class SwiGlu:
    """gate * sigmoid(gate) * up."""


@dataclass(frozen=True)
class ClampedSwiGlu:
    """g * sigmoid(alpha * g) * (u + 1), with g = min(gate, limit) and u = clamp(up, -limit, limit)."""

    limit: float = 7.0
    alpha: float = 1.702


@dataclass(frozen=True)
class Situ:
    """cap(gate) * sigmoid(gate) * cap(up), with cap(x) = limit * tanh(x / limit)."""

    gate_limit: float = 4.0
    up_limit: float = 25.0


Activation = SwiGlu | ClampedSwiGlu | Situ
SWIGLU = SwiGlu()


class Projections(NamedTuple):
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


NAMED_PROJECTIONS = Projections()
NUMBERED_PROJECTIONS = Projections("w1", "w3", "w2")


@dataclass(frozen=True)
class DenseSpec:
    """down(activation(gate x, up x))."""

    width: int
    activation: Activation = SWIGLU
    has_bias: bool = False
    name: str = "mlp"


@dataclass(frozen=True)
class Groups:
    """The experts form equal groups, and a token chooses within its best groups alone."""

    count: int
    kept: int
    ranked_by: Literal[1, 2] = 2
    """A group's rank is the sum of this many of its best scores. V2's `group_limited_greedy` has 1."""


@dataclass(frozen=True)
class Routing:
    """A token takes the `top_k` experts with the best scores, and weighs them by those scores.

    A softmax over the chosen logits, as gpt-oss has it, is the same as a renormalised softmax over all.
    """

    top_k: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalises: bool = True
    scale: float = 1.0
    """Multiplies the weights, last."""

    groups: Groups | None = None
    router: str = "gate"
    has_bias: bool = False
    """Whether the router adds one to its logits."""

    correction: str | None = None
    """The tensor that is added to the scores for the choice, but not for the weights."""

    in_fp32: bool = False
    """The router's weights stay in FP32. Its sums and logits are in FP32 either way."""


@dataclass(frozen=True)
class Latent:
    """The routed experts work on down(x), and the part adds up(norm(their sum)). The router reads x."""

    width: int
    down: str = "routed_expert_down_proj"
    norm: str | None = "routed_expert_norm"
    up: str = "routed_expert_up_proj"


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts, stored as `experts.N.` and a projection."""

    num_experts: int
    width: int
    routing: Routing
    activation: Activation = SWIGLU
    name: str = "mlp"
    projections: Projections = NAMED_PROJECTIONS
    is_fused: bool = False
    """As in gpt-oss, `experts.gate_up_proj` and `experts.down_proj` hold all experts, with biases.

    Gates and ups alternate. Unless they are quantized, they are [expert, input, output].
    """

    shared_width: int = 0
    """Of the MLP `shared_experts`, which every token takes with weight 1."""

    latent: Latent | None = None

    @property
    def shared(self) -> DenseSpec | None:
        name = f"{self.name}.shared_experts"
        return DenseSpec(self.shared_width, self.activation, name=name) if self.shared_width else None

    def __post_init__(self) -> None:
        top_k, groups = self.routing.top_k, self.routing.groups or Groups(1, 1, 1)
        per_group, rest = divmod(self.num_experts, groups.count)
        if rest or per_group < groups.ranked_by or not 1 <= groups.kept <= groups.count:
            raise ConfigError(
                f"config.json keeps {groups.kept} of {groups.count} groups of {self.num_experts} experts. "
                f"The groups must be equal, of {groups.ranked_by} or more. Check n_group and topk_group."
            )
        if not 1 <= top_k <= per_group * groups.kept:
            raise ConfigError(
                f"config.json gives each token {top_k} experts, but it can choose among only "
                f"{per_group * groups.kept}. Check the number of experts, and the number for each token."
            )


FeedForwardSpec = DenseSpec | ExpertsSpec
