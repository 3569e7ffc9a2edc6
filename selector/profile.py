"""A tuning profile: the order of the libraries for each case, as `fmha-serve tune` measured it on one node.

Users keep these files. Every file of format 1 must open for ever, so a new field needs a default.
"""

import json
import os
import uuid
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveInt, ValidationError

from fmha_serve.backends.registry import libraries
from fmha_serve.config.values import Block, explain
from fmha_serve.core.case import AttentionCase, BlockSparsity, Dtype, LatentHeads, LayerKind, Phase
from fmha_serve.core.device import Device
from fmha_serve.core.errors import ConfigError
from fmha_serve.selector.node import Node

FORMAT = 1
MAX_BYTES = 16 << 20


class CaseKey(Block):
    """All of a case that its speed depends on, but for the device. A draft layer is like any other."""

    kind: LayerKind
    num_heads: PositiveInt
    num_kv_heads: PositiveInt
    head_dim: PositiveInt
    window: PositiveInt | None
    has_sinks: bool
    dtype: Dtype
    phase: Phase
    query_len: PositiveInt
    page_size: PositiveInt
    kv_dtype: Dtype
    soft_cap: float | None = None
    sparsity: BlockSparsity | None = None
    latent: LatentHeads | None = None

    @classmethod
    def of(cls, case: AttentionCase) -> Self:
        values = vars(case.layer) | vars(case)
        return cls(**{name: values[name] for name in cls.model_fields})


class TunedCase(Block):
    case: CaseKey
    order: tuple[str, ...]
    """The fastest first. Empty where the default order stands. The fields below only explain it."""

    cells: tuple[str, ...] = ()
    times_us: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    """Each library's time on each cell."""

    dropped: dict[str, str] = Field(default_factory=dict)
    """Why each other library is not in the order."""


class Profile(Block):
    node: Node
    cases: tuple[TunedCase, ...]

    def find(self, case: AttentionCase) -> TunedCase | None:
        key = CaseKey.of(case)
        return next((tuned for tuned in self.cases if tuned.case == key), None)


def load_profile(path: Path, device: Device, card: str | None) -> tuple[Profile | None, list[str]]:
    """The profile if it fits the node, and warnings. `card` is None for a node that is only described."""
    profile = read_profile(path)
    node = Node.here(device, card) if card else profile.node.assumed_for(device)
    named = {name for tuned in profile.cases for name in tuned.order}
    differences = profile.node.differences(node) or [
        f"the library {name}, which is not installed here" for name in sorted(named - set(libraries()))
    ]
    if differences:
        return None, [
            f"The profile {path} is not used, since it was measured with {'; '.join(differences)}. "
            "Run `fmha-serve tune` on the node that serves."
        ]
    if card:
        return profile, []
    return profile, [
        f"These routes follow the profile {path}, but the card and versions of a described node cannot be "
        f"checked. `fmha-serve serve` uses the profile only on {profile.node}."
    ]


def read_profile(path: Path) -> Profile:
    def damaged(why: str) -> ConfigError:
        return ConfigError(
            f"{path} is damaged or is not a profile: {why}\n"
            "Name another file with --profile, or delete this one and run `fmha-serve tune` again."
        )

    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:  # the last two: a NUL, and an unknown ~user
        raise ConfigError(
            f"Cannot read the profile {path}: {error}. `fmha-serve tune` writes one."
        ) from error
    if len(data) > MAX_BYTES:
        raise damaged(f"it is larger than {MAX_BYTES >> 20} MiB.")
    try:
        fields = json.loads(data)  # given bytes, it takes a BOM
    except (ValueError, RecursionError) as error:
        raise damaged(f"{error}.") from error
    number = fields.pop("format", None) if isinstance(fields, dict) else None
    if type(number) is not int or number < 1:
        raise damaged('it has no "format" number.')
    if number > FORMAT:
        raise ConfigError(
            f"The profile {path} has format {number}, and this fmha-serve reads up to format {FORMAT}. "
            "Upgrade fmha-serve, or run `fmha-serve tune` with another --profile."
        )
    try:
        return Profile.model_validate(fields)
    except ValidationError as error:
        raise damaged(explain(error).splitlines()[0]) from error


def write_profile(profile: Profile, path: Path) -> None:
    """A reader sees the old file or the new one, whole, even after a crash."""
    text = json.dumps({"format": FORMAT, **profile.model_dump(mode="json")}, indent=1)
    target = path.expanduser().resolve()
    unfinished = target.with_name(f".unfinished-{uuid.uuid4().hex}")
    try:
        with unfinished.open("x", encoding="utf-8") as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
        unfinished.replace(target)
    except OSError as error:
        raise ConfigError(f"Cannot write the profile {path}: {error}") from error
    finally:
        unfinished.unlink(missing_ok=True)
