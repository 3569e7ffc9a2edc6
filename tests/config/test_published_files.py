"""trtllm-serve's published files, each with the model that it is for, as people save them."""

import re

import pytest

from tests.config.checkpoints import M3_EAGLE3, run_cli, write_checkpoint

TABLE = "Attention routes of"
DRAFT = "--set=speculative_config.speculative_model={models}/Qwen3-8B-Eagle3"
M3_DRAFT = "--set=speculative_config.speculative_model={m3_draft}"

# There is no Llama 4 config at hand, so its files run with Llama 3.1.
FILES = {
    "deepseek-r1-latency": ("DeepSeek-R1", [], TABLE),
    "deepseek-r1-throughput": ("DeepSeek-R1", [], TABLE),
    "gpt-oss-120b-b200-1k1k-conc256": ("gpt-oss-120b", [], TABLE),
    "gpt-oss-120b-latency": ("gpt-oss-120b", [], TABLE),
    "kimi-k3-helix16-gen": ("Kimi-K3", [], "asks for disaggregated serving"),
    "llama-4-maverick-eagle3": ("Llama-3.1-8B", [DRAFT], TABLE),
    "llama-4-scout": ("Llama-3.1-8B", [], TABLE),
    "minimax-m3-rubin-tp2-eagle3": ("MiniMax-M3-NVFP4", [M3_DRAFT], TABLE),
    "minimax-m3-throughput": ("MiniMax-M3", [], TABLE),
    "qwen3-single-gpu": ("Qwen3-0.6B", [], TABLE),
}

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
    model, words, expected = FILES[name]
    models, path = published_configs / "models", tmp_path / "config.yaml"

    def check(content):
        path.write_bytes(content)
        caplog.clear()
        extra = [word.format(models=models, m3_draft=write_checkpoint(tmp_path, M3_EAGLE3)) for word in words]
        return run_cli(
            capsys, "check", models / model, "--sm", 107, "--config", path, *extra
        ), caplog.messages

    text = (published_configs / "trtllm" / f"{name}.yaml").read_text()
    outcome, logged = check(text.encode())
    assert outcome.status == (0 if expected == TABLE else 2)
    assert expected in outcome.out + outcome.err
    assert "Unknown key" not in outcome.err
    for variant, rewrite in VARIANTS.items():
        assert check(rewrite(text)) == (outcome, logged), variant
