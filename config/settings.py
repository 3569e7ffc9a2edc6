"""Everything that an operator can set, under trtllm-serve's names.

A field here takes effect. The rest of trtllm-serve's keys are in `keys`.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, SecretStr, ValidationError, field_validator

from fmha_serve.config.blocks import (
    CpConfig,
    CudaGraphConfig,
    KvCacheConfig,
    SparseAttentionConfig,
    SpeculativeConfig,
)
from fmha_serve.config.chat_formats import AUTO, unknown_parsers
from fmha_serve.config.triage import triage
from fmha_serve.config.values import (
    ANY_CASE,
    Block,
    DerivedSize,
    LogLevel,
    ModelDtype,
    Modeling,
    Text,
    explain,
)
from fmha_serve.core.errors import ConfigError

GPU_STALL_TIMEOUT_S, CPU_STALL_TIMEOUT_S = 60, 600
"""A CPU can take minutes over one step."""

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
VariableValue = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Settings(Block):
    """Make one with `build`. `Deployment` holds the values that depend on the model or the device."""

    model: Text
    """A Hugging Face name or a folder."""

    revision: Text | None = None
    tokenizer: Text | None = None
    chat_template: Text | None = None
    tool_parser: Annotated[Text, ANY_CASE] = AUTO
    reasoning_parser: Annotated[Text, ANY_CASE] = AUTO
    dtype: ModelDtype = None
    load_format: Annotated[Literal["auto", "dummy"], ANY_CASE] = "auto"
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Laid over the model's config.json."""

    device: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = "auto"
    kernel_dir: Path | None = None
    """The folder that `fmha-serve warm` fills and `serve` reads."""

    profile: Path | None = None
    """The file that `fmha-serve tune` writes. Its orders replace the default ones."""

    env_overrides: dict[VariableName, VariableValue] = Field(default_factory=dict, repr=False)

    max_batch_size: PositiveInt = 2048
    max_num_tokens: PositiveInt = 8192
    max_seq_len: PositiveInt | None = None
    disable_overlap_scheduler: bool = False
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()

    tensor_parallel_size: PositiveInt = 1
    pipeline_parallel_size: PositiveInt = 1
    context_parallel_size: PositiveInt = 1
    cp_config: CpConfig = CpConfig()
    enable_attention_dp: bool = False
    moe_expert_parallel_size: DerivedSize = None
    moe_tensor_parallel_size: DerivedSize = None
    gpus_per_node: PositiveInt | None = None
    """The most GPUs to use on each machine. Unset, all that are visible."""

    modeling_v2: Modeling = "auto"
    """Whether a model target is left unused, used where one fits, or required."""

    speculative_config: SpeculativeConfig | None = None
    sparse_attention_config: SparseAttentionConfig | None = None

    host: Text = "localhost"
    port: int = Field(default=8000, ge=0, le=65535)
    served_model_name: Text | None = None
    api_key: SecretStr | None = None
    api_keys: tuple[SecretStr, ...] = ()
    """Further keys. Requests with different keys share no cached prefix."""

    report_addr: Path | None = None
    """A file that gets the bound host:port."""

    log_level: LogLevel = "info"
    stream_interval: PositiveInt = 1
    max_queue_size: int = Field(default=8192, ge=0)
    """Sequences admitted beyond `max_batch_size`."""

    drain_timeout_s: int = Field(default=20, ge=0, le=86400)
    """How long open requests may go on after a signal. Kubernetes kills after 30 s."""

    startup_timeout_s: int = Field(default=7200, gt=0, le=10**6)
    """How long the start may take, with its downloads and builds."""

    stall_timeout_s: PositiveInt | None = None
    """How long the engine may take over one step. Unset, it depends on the device."""

    max_stats_len: int = Field(default=1000, ge=0, le=10**6)
    """How many steps `/metrics` keeps between reads."""

    _ignored_keys: tuple[str, ...] = ()
    _unserved_keys: tuple[str, ...] = ()

    @field_validator("api_key")
    @classmethod
    def _is_not_blank(cls, key: SecretStr | None) -> SecretStr | None:
        # An unset shell variable must not turn the key check off.
        if key is not None and not key.get_secret_value().strip():
            raise ValueError("the key is empty. Give one, or leave it out to serve without a key")
        return key

    @field_validator("api_keys", mode="before")
    @classmethod
    def _are_not_blank(cls, keys: Any) -> Any:
        # Checked as a whole, since a complaint about one entry would quote it.
        is_list = isinstance(keys, list | tuple) and len(keys) > 0
        if not (is_list and all(isinstance(key, str) and key.strip() for key in keys)):
            raise ValueError("expected a list of one or more strings, none of them empty")
        return keys

    @classmethod
    def build(cls, /, **keys: Any) -> Self:
        """Takes the keys of a trtllm-serve YAML file, and `model`. Raises `ConfigError`."""
        for key in ("model", "tokenizer"):
            if isinstance(keys.get(key), Path):
                keys[key] = str(keys[key])
        sorted_keys = triage(keys, cls)
        faults = list(sorted_keys.faults)
        # Null restores other defaults. Here it is a template's unset variable, and would open the server.
        faults += [
            f"{key}: the key is empty. Give one, or leave it out to serve without a key."
            for key in ("api_key", "api_keys")
            if keys.get(key, "") is None
        ]
        try:
            settings = cls.model_validate(sorted_keys.fields)
        except ValidationError as error:
            faults.append(explain(error, secrets=("api_key", "api_keys")))
        if faults:
            raise ConfigError("\n".join(faults))
        idle = settings.speculative_config.idle_keys if settings.speculative_config else []
        settings._ignored_keys = (*sorted_keys.ignored, *(f"speculative_config.{key}" for key in idle))
        settings._unserved_keys = sorted_keys.unserved
        return settings

    @property
    def ignored_keys(self) -> tuple[str, ...]:
        """Keys that were given and only tune something that fmha-serve does not have."""
        return self._ignored_keys

    @property
    def unserved_keys(self) -> tuple[str, ...]:
        """Keys that were given, leave the routes as they are, and cannot be served."""
        return (*self._unserved_keys, *unknown_parsers(self.tool_parser, self.reasoning_parser))

    def late_start(self, stage: str) -> str:
        return (
            f"The start took over {self.startup_timeout_s} s, and was ended while {stage}. "
            "If it was only slow, raise startup_timeout_s."
        )

    def stall_timeout(self, *, is_gpu: bool) -> int:
        return self.stall_timeout_s or (GPU_STALL_TIMEOUT_S if is_gpu else CPU_STALL_TIMEOUT_S)

    @property
    def model_id(self) -> str:
        """The name that clients see: the served name, else a folder's base name, else the model."""
        folder = os.path.expanduser(self.model)
        return self.served_model_name or (
            Path(os.path.abspath(folder)).name if os.path.isdir(folder) else self.model
        )
