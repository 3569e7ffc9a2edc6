"""trtllm-serve's published files, each with the model that it is for, as people save them."""

import re

import pytest

from tests.config.checkpoints import M3_EAGLE3, run_cli, write_checkpoint

GENERAL = "modeling_v2 is auto: the general path"
LLAMA_EAGLE3 = M3_EAGLE3 | {"hidden_size": 4096, "vocab_size": 128256}

# The Llama 4 files run with Llama 3.1, since their own model is refused.
ACCEPTED = {
    "deepseek-r1-throughput": ("DeepSeek-R1", None, "dep8. modeling_v2 is auto: the target deepseek_r1"),
    "gpt-oss-120b-b200-1k1k-conc256": ("gpt-oss-120b", None, f"dep2. {GENERAL}"),
    "gpt-oss-120b-latency": ("gpt-oss-120b", None, "tp8. modeling_v2 is auto: the target gpt_oss_120b"),
    "llama-4-maverick-eagle3": ("Llama-3.1-8B", LLAMA_EAGLE3, f"tp4_ep4. {GENERAL}"),
    "llama-4-scout": ("Llama-3.1-8B", None, f"tp1. {GENERAL}"),
    "minimax-m3-rubin-tp2-eagle3": ("MiniMax-M3-NVFP4", M3_EAGLE3, "tp2. modeling_v2 is require: the target"),
    "minimax-m3-throughput": ("MiniMax-M3", None, "dep8. modeling_v2 is auto: the target minimax_m3"),
    "qwen3-single-gpu": ("Qwen3-0.6B", None, f"tp1. {GENERAL}"),
}
REFUSED = {
    "deepseek-r1-latency": ("DeepSeek-R1", None, "use_relaxed_acceptance_for_thinking asks for relaxed"),
    "kimi-k3-helix16-gen": ("Kimi-K3", None, "cache_transceiver_config.backend asks for disaggregated"),
}
FILES = ACCEPTED | REFUSED

VARIANTS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "quoted numbers": lambda text: re.sub(r"(?<=[ \[,])(\d[\d.]*)(?=[,\]\n])", r'"\1"', text).encode(),
    "capitals": lambda text: re.sub(
        r"\b(fp8|nvfp4|true|false)\b", lambda word: word[0].upper(), text
    ).encode(),
}


def test_every_published_file_is_covered(published_configs):
    assert {path.stem for path in (published_configs / "trtllm").glob("*.yaml")} == set(FILES)


@pytest.mark.parametrize("name", FILES)
def test_a_file_and_its_variants_give_one_table_or_one_refusal(
    name, published_configs, tmp_path, capsys, caplog
):
    (model, draft, expected), path = FILES[name], tmp_path / "config.yaml"
    words = [published_configs / "models" / model, "--sm", 107 if "rubin" in name else 100, "--config", path]
    if draft:
        words.append(f"--set=speculative_config.speculative_model={write_checkpoint(tmp_path, draft)}")

    def check(content):
        path.write_bytes(content)
        caplog.clear()
        return run_cli(capsys, "check", *words), caplog.messages

    text = (published_configs / "trtllm" / f"{name}.yaml").read_text()
    outcome, logged = check(text.encode())
    if name in ACCEPTED:
        assert outcome.status == 0 and f"Layout {expected}" in outcome.out
        assert "serve` refuses" not in outcome.out
    else:
        assert outcome.status == 2 and expected in outcome.err
    assert "Unknown key" not in outcome.err
    for variant, rewrite in VARIANTS.items():
        assert check(rewrite(text)) == (outcome, logged), variant


@pytest.mark.parametrize("name", ["llama-4-maverick-eagle3", "llama-4-scout"])
def test_llama_4_is_refused_by_name(name, published_configs, tmp_path, capsys):
    config = {"architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4"}
    path = published_configs / "trtllm" / f"{name}.yaml"
    outcome = run_cli(capsys, "check", write_checkpoint(tmp_path, config), "--sm", 100, "--config", path)
    assert outcome.status == 2
    assert "Llama4ForConditionalGeneration, which fmha-serve does not support" in outcome.err


def test_k3s_helix_file_routes_without_the_two_features_that_are_refused(published_configs, capsys):
    path = published_configs / "trtllm" / "kimi-k3-helix16-gen.yaml"
    words = ["check", published_configs / "models" / "Kimi-K3", "--sm", 100, "--config", path]
    words.append("--set=cache_transceiver_config.backend=null")
    assert "reads a bf16 or fp8 cache here, not nvfp4" in run_cli(capsys, *words).err
    table = run_cli(capsys, *words, "--kv_cache_dtype=fp8").out
    assert "Layout tp1_cp16_moetp4_ep4. modeling_v2 is auto: the target kimi_k3" in table
