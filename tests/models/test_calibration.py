"""The transforms against exact attention, on the GPU's kernels where there is one."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from fmha_serve.core.case import Dtype
from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.models.calibration import calibrate
from fmha_serve.models.checkpoint.weights import Checkpoint, RandomWeights
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.families.llama import Llama
from fmha_serve.models.families.qwen import Qwen3
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.one_prompt import OnePrompt
from tests.engine.driving import random_prompts
from tests.engine.oracle import logits_by
from tests.models.expert_models import save_gpt_oss, save_m3
from tests.models.test_kimi import save_kimi_linear
from tests.models.tiny_models import save_tiny_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load(folder, *kv_dtypes, weights=None, sizes=None):
    config = read_model_config(str(folder), None, sizes or {})
    device = DEVICE if isinstance(config, Llama | Qwen3) else torch.device("cpu")  # a GPU has no FP32 experts
    weights = weights or Checkpoint([folder / "model.safetensors"], torch.float32, device)
    layers = [CachedLayer(i, config.layers()[i], dtype) for i, dtype in enumerate(kv_dtypes)]
    return calibrate(Decoder(config, weights), layers)


def run(model, length=60):
    """The final hidden states, and each layer's keys and values."""
    cached, tokens = [], torch.tensor(random_prompts(length)[0], device=model.device)
    attention = OnePrompt(model, length, lambda index, query, *both: cached.append(both))
    return model.forward(tokens, torch.arange(length, device=model.device), attention), cached


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_same_output(model, plain, **options):
    torch.testing.assert_close(run(model, **options)[0], run(plain, **options)[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("variant", ["llama", "llama-biased-linear", "qwen3-yarn"])
def test_exact_attention_is_unchanged(variant, tmp_path):
    save_tiny_model(variant, tmp_path)
    assert_same_output(load(tmp_path, Dtype.NVFP4, Dtype.FP8), load(tmp_path))


@pytest.mark.parametrize("head_dim", [80, 96, 128])
def test_random_weights_of_any_head_size_are_unharmed(head_dim, tmp_path):
    save_tiny_model("llama", tmp_path)
    models = (
        load(tmp_path, *dtypes, weights=RandomWeights(torch.float32, DEVICE), sizes={"head_dim": head_dim})
        for dtypes in ([Dtype.NVFP4] * 2, [])
    )
    assert_same_output(*models)


def test_a_learned_sink_keeps_its_share(tmp_path):
    save_gpt_oss(tmp_path)
    assert_same_output(load(tmp_path, Dtype.FP8, Dtype.FP8), load(tmp_path))


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_sparse_layers_are_brought_into_range_and_choose_the_same_blocks(tmp_path, format):
    save_m3(tmp_path, format)
    model = load(tmp_path, Dtype.FP8, Dtype.NVFP4, Dtype.NVFP4)
    assert_same_output(model, load(tmp_path), length=300)
    for layer, both in enumerate(run(model)[1]):
        for rows, scale in zip(both, model.kv_scales.get(layer, (1, 1)), strict=True):
            assert 4 < rows.abs().max() / scale < 32


def test_latent_and_recurrent_layers_are_passed_through_unchanged(tmp_path):
    reference = save_kimi_linear(tmp_path)
    model = load(tmp_path, Dtype.FP32, Dtype.FP8)
    expected = logits_by(reference)(random_prompts(60)[0])
    torch.testing.assert_close(model.logits(run(model)[0]), expected, atol=1e-3, rtol=0)


def test_only_quantized_layers_change_and_every_start_agrees(tmp_path):
    save_tiny_model("llama", tmp_path)
    plain, mixed, again = (
        run(load(tmp_path, Dtype.FP32, last))[1] for last in (Dtype.FP32, Dtype.NVFP4, Dtype.NVFP4)
    )
    assert all(map(torch.equal, mixed[0], plain[0]))
    assert not any(map(torch.equal, mixed[1], plain[1]))
    assert all(map(torch.equal, mixed[1], again[1]))


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_any_magnitude_lands_well_within_e4m3(size, tmp_path):
    save_tiny_model("llama", tmp_path)
    edit(
        tmp_path, lambda it: [it[f"model.layers.0.self_attn.{side}_proj.weight"].mul_(size) for side in "kv"]
    )
    for rows in run(load(tmp_path, Dtype.NVFP4))[1][0]:
        assert 4 < rows.abs().max() < 32


def test_zero_keys_and_values_stay_finite(tmp_path):
    save_tiny_model("llama", tmp_path)
    edit(tmp_path, lambda it: [it[f"model.layers.0.self_attn.{side}_proj.weight"].zero_() for side in "kv"])
    assert_same_output(load(tmp_path, Dtype.FP8, Dtype.FP8), load(tmp_path))


@pytest.mark.parametrize(
    "misfit", [1, 1 / 6, 1 / 100, 1000]
)  # as calibrated, for NVFP4, stale, a placeholder
def test_any_scale_from_a_checkpoint_lands_well_within_e4m3(misfit, tmp_path):
    save_tiny_model("llama", tmp_path)
    scales = [rows.abs().max().cpu() / 448 * misfit for rows in run(load(tmp_path))[1][0]]
    names = (f"model.layers.0.self_attn.{side}_scale" for side in "kv")
    edit(tmp_path, lambda it: it.update(zip(names, scales, strict=True)))
    model = load(tmp_path, Dtype.FP8)
    for rows, scale in zip(run(model)[1][0], model.kv_scales[0], strict=True):
        assert (448 / 16 if misfit <= 1 else 4) < rows.abs().max() / scale < 448 / 2
