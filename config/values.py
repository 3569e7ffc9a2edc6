"""The value types of the settings, and how a rejected value is reported."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from fmha_serve.core.case import Dtype

DTYPE_SPELLINGS = {
    "auto": None,
    **{dtype.value: dtype for dtype in Dtype},
    "bfloat16": Dtype.BF16,
    "float16": Dtype.FP16,
    "half": Dtype.FP16,
    "float32": Dtype.FP32,
    "float": Dtype.FP32,
    "fp8_e4m3": Dtype.FP8,
    "float8_e4m3fn": Dtype.FP8,
}

TRTLLM_LOG_LEVELS = {"internal_error": "critical", "verbose": "debug", "trace": "debug"}


class Block(BaseModel):
    """One mapping of the configuration."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True
    )


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _kv_dtype(value: Any) -> Dtype | None:
    spelling = _lower(str("auto" if value is None else value)).removeprefix("torch.")
    if spelling not in DTYPE_SPELLINGS:
        raise ValueError(f"expected auto or one of {', '.join(Dtype)}")
    return DTYPE_SPELLINGS[spelling]


def _model_dtype(value: Any) -> Dtype | None:
    dtype = _kv_dtype(value)
    if dtype and dtype.is_quantized:
        raise ValueError(f"expected auto, bf16, fp16 or fp32. For the cache, use --kv_cache_dtype {dtype}")
    return dtype


def _log_level(value: Any) -> str:
    level: str = _lower(str(value))
    return TRTLLM_LOG_LEVELS.get(level, level)


def _derived_size(value: Any) -> Any:
    return None if str(value).strip() == "-1" else value


def _modeling(value: Any) -> Any:
    return "off" if value is False else _lower(value)  # YAML reads a bare `off` as false


ANY_CASE = BeforeValidator(_lower)

Text = Annotated[str, Field(min_length=1)]
KvDtype = Annotated[Dtype | None, BeforeValidator(_kv_dtype)]
"""None stands for `auto`."""

ModelDtype = Annotated[Dtype | None, BeforeValidator(_model_dtype)]
"""None stands for `auto`."""

DerivedSize = Annotated[PositiveInt | None, BeforeValidator(_derived_size)]
"""None, which trtllm-serve writes as -1, lets it follow from the other sizes."""

Modeling = Annotated[Literal["off", "auto", "require"], BeforeValidator(_modeling)]
LogLevel = Annotated[Literal["critical", "error", "warning", "info", "debug"], BeforeValidator(_log_level)]


def explain(error: ValidationError, secrets: tuple[str, ...] = ()) -> str:
    """One line for each rejected value, with its dotted key. The values of `secrets` are not shown."""

    def line(fault: Mapping[str, Any]) -> str:
        key = ".".join(str(part) for part in fault["loc"] if part != "[key]")
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "model_type":
            reason = "expected a mapping of keys to values"
        shown = "" if key in secrets or isinstance(fault["input"], Mapping) else f" is {fault['input']!r}"
        return f"{key}{shown}: {reason[0].lower()}{reason[1:]}." if key else f"{reason}."

    return "\n".join(map(line, error.errors()))
