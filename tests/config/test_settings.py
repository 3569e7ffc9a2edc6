import argparse

import pytest

from fmha_serve.config import flags
from fmha_serve.config.blocks import CudaGraphConfig
from fmha_serve.config.keys import KEYS, Fate
from fmha_serve.config.settings import Settings
from fmha_serve.config.tree import nested
from fmha_serve.config.triage import fields_of
from fmha_serve.core.case import Dtype
from fmha_serve.core.errors import ConfigError


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Settings from a command line, with `yaml` as its --config."""
    monkeypatch.delenv(flags.API_KEY_VARIABLE, raising=False)

    def read(*words, yaml=""):
        (tmp_path / "config.yaml").write_bytes(yaml if isinstance(yaml, bytes) else yaml.encode())
        parser = argparse.ArgumentParser()
        flags.add_arguments(parser)
        return flags.settings_from(
            parser.parse_args(["m", "--config", str(tmp_path / "config.yaml"), *words])
        )

    return read


@pytest.mark.parametrize(
    ("yaml", "words", "expected"),
    [
        ("", [], 2048),
        ("max_batch_size: 1", [], 1),
        ("max_batch_size: 1", ["--max_batch_size", "2048"], 2048),
        ("max_batch_size: 1", ["--set", "max_batch_size=3", "--max_batch_size", "2"], 3),
        ("", ["--set", "max_batch_size=3", "--set", "max_batch_size=4"], 4),
        ("max_batch_size: 1", ["--set", "max_batch_size=null"], 2048),
    ],
)
def test_set_beats_flags_which_beat_yaml(read, yaml, words, expected):
    assert read(*words, yaml=yaml).max_batch_size == expected


def test_blocks_merge_key_by_key(read):
    yaml = "kv_cache_config: {dtype: nvfp4, tokens_per_block: 64, max_tokens: 9}"
    cache = read(
        "--kv_cache_dtype", "fp8", "--set", "kv_cache_config.max_tokens=7", yaml=yaml
    ).kv_cache_config
    assert (cache.dtype, cache.tokens_per_block, cache.max_tokens) == (Dtype.FP8, 64, 7)


def test_an_old_name_in_the_file_takes_effect_and_yields_to_the_flag(read):
    yaml = "kv_cache_free_gpu_memory_fraction: 0.5"
    assert read(yaml=yaml).kv_cache_config.free_gpu_memory_fraction == 0.5
    assert (
        read("--free_gpu_memory_fraction", "0.25", yaml=yaml).kv_cache_config.free_gpu_memory_fraction == 0.25
    )


def test_yaml_does_not_reinterpret_text(read):
    settings = read(yaml="revision: 0123456\nserved_model_name: 1.10\nenv_overrides: {A: 1, B: off}")
    assert (settings.revision, settings.served_model_name) == ("0123456", "1.10")
    assert settings.env_overrides == {"A": "1", "B": "off"}


def test_a_merged_anchor_is_no_duplicate(read):
    yaml = "moe_config: &a {max_num_tokens: 1}\n<<: *a\nmax_num_tokens: 2"
    assert read(yaml=yaml).max_num_tokens == 2


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("port: 1\nhost: a\nport: 2", "line 3: duplicate key 'port', first set on line 1"),
        ("kv_cache_config:\n  dtype: fp8\n  dtype: auto", "line 3: duplicate key 'dtype'"),
        ("port: 1\nkv_cache_config:\n\tdtype: fp8", "line 3: found character"),
        ("port: 1\nhost: [a\nrevision: b", "from line 2"),
        ("port: 1\nhost:\xa0a\nrevision: b", "no-break spaces"),
        (b"port: 1\nhost: caf\xe9\n", "line 2: .* UTF-8"),
        ("port: !!python/name:os.getcwd", "line 1: could not determine a constructor"),
        ("null: 1", "line 1: a key must be a name"),
        ("- port", "must hold a mapping"),
        ("max_batch_sise: 1", "Unknown key 'max_batch_sise'. Did you mean 'max_batch_size'"),
        ("kv_cache_config: {dtyp: fp8}", "Did you mean 'kv_cache_config.dtype'"),
        ("moe_config: {bakend: x}", "Did you mean 'moe_config.backend'"),
        ("enable_block_reuse: false", "Did you mean 'kv_cache_config.enable_block_reuse'"),
        ("moe_config: TRTLLM", "moe_config is 'TRTLLM': expected a mapping"),
        ("kv_cache_config: fp8", "kv_cache_config is 'fp8': expected a mapping"),
        ("max_batch_size: true", "max_batch_size is 'true'"),
        ("max_num_tokens: 0", "max_num_tokens is '0'"),
        ("dtype: fp8", "use --kv_cache_dtype fp8"),
        ("kv_cache_config: {dtype: int8}", "kv_cache_config.dtype is 'int8': expected auto or one of"),
        ("kv_cache_config: {tokens_per_block: 48}", "one of 16, 32, 64, 128"),
        ("kv_cache_config: {free_gpu_memory_fraction: 90}", "less than or equal to 1"),
        ("kv_cache_config: {free_gpu_memory_fraction: nan}", "free_gpu_memory_fraction is 'nan'"),
        ("kv_cache_config: {layer_dtypes: {3-1: fp8}}", "'3-1' does not name layers"),
        ("cuda_graph_config: {batch_sizes: [1, 2], max_batch_size: 4}", "largest of batch_sizes is 2"),
        ("speculative_config: {decoding_type: Eagle3, max_draft_len: 3}", "needs speculative_model"),
        ("speculative_config: {decoding_type: NGram}", "needs max_draft_len"),
        ("speculative_config: {decoding_type: PARD}", "decoding_type is 'pard'"),
        ("speculative_config: {max_draft_len: 1, num_nextn_predict_layers: 2}", "the two differ"),
        ("env_overrides: {'A=B': c}", "env_overrides"),
        ("lora_config: {lora_dir: [a]}", "lora_config asks for LoRA"),
        ("cache_transceiver_config: {backend: NIXL}", "asks for disaggregated serving"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, yaml, message):
    with pytest.raises(ConfigError, match=message):
        read(yaml=yaml)


def test_all_faults_come_at_once():
    with pytest.raises(ConfigError, match=r"(?s)'prot'.*beam search.*max_seq_len"):
        Settings.build(model="m", prot=1, max_beam_width=4, max_seq_len=-1)


@pytest.mark.parametrize("key", KEYS)
def test_no_listed_key_is_dropped_in_silence(key):
    blocks = {
        "speculative_config": {"decoding_type": "MTP"},
        "sparse_attention_config": {"algorithm": "minimax_m3"},
    }

    def build(value):
        given = nested(key, value)
        for block in blocks.keys() & given.keys():
            given[block] |= blocks[block]
        return Settings.build(model="m", **given)

    assert key not in dict(fields_of(Settings))
    for harmless in (None, *KEYS[key].harmless):
        assert build(harmless).ignored_keys + build(harmless).unserved_keys == ()
    if KEYS[key].fate is Fate.REFUSED:
        with pytest.raises(ConfigError, match=f"^{key} asks for"):
            build("7")
    else:
        named = build("7").ignored_keys if KEYS[key].fate is Fate.IGNORED else build("7").unserved_keys
        assert named == (key,)


def test_every_flag_sets_a_known_key():
    assert {flag.destination for flag in flags.FLAGS} <= {*KEYS, *dict(fields_of(Settings))}


def test_the_api_key_comes_from_the_flag_or_else_the_environment(read, monkeypatch):
    assert read().api_key is None
    monkeypatch.setenv(flags.API_KEY_VARIABLE, "from-environment")
    assert read().api_key.get_secret_value() == "from-environment"
    assert read("--api_key", "typed").api_key.get_secret_value() == "typed"


@pytest.mark.parametrize("words", [["--api_key", ""], ["--set", "api_key="]])
def test_an_empty_api_key_does_not_open_the_server(read, words):
    with pytest.raises(ConfigError, match="the key is empty"):
        read(*words)


@pytest.mark.parametrize("yaml", ["api_key:", "api_keys:", "api_keys:\n  -\n", "api_keys: []"])
def test_a_key_left_blank_in_the_file_does_not_open_the_server(read, yaml):
    with pytest.raises(ConfigError, match="empty"):
        read(yaml=yaml)


def test_the_api_key_is_never_shown(read):
    settings = read("--api_key", "MARKER")
    assert "MARKER" not in repr(settings) + settings.model_dump_json()
    unquoted = [f"api_key: {sign}MARKER" for sign in ("*", "!", "!!", "!MARKER!", "&MARKER x\nhost: &")]
    for yaml in (*unquoted, "api_key: [MARKER]", "api_key: 'MARKER", "api_kee: MARKER"):
        with pytest.raises(ConfigError) as error:
            read(yaml=yaml)
        assert "MARKER" not in str(error.value)


@pytest.mark.parametrize(
    ("keys", "limit", "expected"),
    [
        ({}, 2048, (1, 2, 4, *range(8, 129, 8), *range(192, 513, 64))),
        ({}, 20, (1, 2, 4, 8, 16, 20)),
        ({}, 1, (1,)),
        ({"max_batch_size": 300}, 2048, (1, 2, 4, *range(8, 129, 8), 192, 256, 300)),
        ({"batch_sizes": [8, 1, 8, 64]}, 2048, (1, 8, 64)),
        ({"batch_sizes": [1, 8, 64]}, 10, (1, 8, 10)),
    ],
)
def test_graph_batch_sizes(keys, limit, expected):
    assert CudaGraphConfig(**keys).sizes_up_to(limit) == expected


def test_the_model_id_is_the_served_name_then_the_folder_then_the_model(tmp_path):
    assert Settings.build(model=tmp_path, served_model_name="x").model_id == "x"
    assert Settings.build(model=f"{tmp_path}/").model_id == tmp_path.name
    assert Settings.build(model="owner/name").model_id == "owner/name"
