import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from fmha_serve.server.cli import main
from tests.models.tiny_models import save_tiny_model

TEXT = Path(__file__).with_name("harbour.txt")
BOS = 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model whose tokens are ASCII codes, after a beginning-of-sequence token."""
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model("llama", folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({chr(code): code for code in range(128)}, [], unk_token="?")
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture
def measure(folder, tmp_path):
    def measure(*flags, model=folder, text=TEXT):
        words = ["bench", "quality", model, "--text", text, "--json", tmp_path / "out.json", *flags]
        assert main(list(map(str, words))) == 0
        return {row["kv_dtype"]: row for row in json.loads((tmp_path / "out.json").read_text())["results"]}

    return measure


def test_each_dtype_is_compared_with_the_unquantized_cache(measure, folder, capsys):
    rows = measure("--device", "cpu", "--tokens", 200, "--window", 101, "--max_num_tokens", 48)
    assert list(rows) == ["fp32", "fp8", "fp8_nvfp4", "nvfp4"]
    exact, fp8, mixed, nvfp4 = (row["kl_divergence"] for row in rows.values())
    assert 0 == exact < fp8 < mixed < nvfp4
    assert rows["fp32"]["top1_agreement"] == 1 > rows["nvfp4"]["top1_agreement"] > 0.5
    windows = torch.tensor([[BOS, *TEXT.read_bytes()[start : start + 100]] for start in (0, 100)])
    loss = transformers.AutoModelForCausalLM.from_pretrained(folder)(windows, labels=windows).loss
    assert rows["fp32"]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert "200 tokens in windows of 101" in capsys.readouterr().out


def test_a_named_cache_is_measured_alone_and_windows_line_ends_change_nothing(measure, tmp_path):
    flags = ["--device", "cpu", "--tokens", 600, "--kv_cache_dtype", "nvfp4"]
    flags += ["--set", "kv_cache_config.layer_dtypes={0: fp8}"]
    saved = tmp_path / "saved.txt"
    saved.write_text(TEXT.read_text(), encoding="utf-8-sig", newline="\r\n")
    rows = measure(*flags)
    assert list(rows) == ["fp32", "fp8+nvfp4"]
    assert measure(*flags, text=saved) == rows


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "Cannot read --text"),
        (b"", [], "fewer than two tokens"),
        ("text".encode("utf-16"), [], "Save it as UTF-8"),
        (b"text", ["--window", "1"], "at least 2"),
        (b"text", ["--window", "513"], "the context is 512"),
        (b"text", ["--json", "."], "Cannot write --json"),
        (b"text", ["--set", "model_kwargs.vocab_size=100"], "Check --tokenizer"),
    ],
)
def test_bad_input_gets_one_message(folder, tmp_path, capsys, content, flags, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert main(["bench", "quality", str(folder), "--text", str(tmp_path / "text"), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.real_model
def test_the_real_model_meets_the_quality_targets(measure, real_model):
    rows = measure(model=real_model)
    # The targets are 0.006 and 0.04. This text is easy, so these are tighter: they fail with no transforms.
    assert 0 < rows["fp8"]["kl_divergence"] <= 0.0045
    assert 0 < rows["nvfp4"]["kl_divergence"] <= 0.027
