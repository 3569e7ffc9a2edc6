"""FP8 checkpoints against transformers on the matrices that they stand for. On a GPU, if there is one."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from triton.runtime import interpreter

from fmha_serve.core.case import Dtype
from fmha_serve.core.errors import ConfigError
from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.models.calibration import calibrate
from fmha_serve.models.checkpoint.weights import open_weights
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.kernels.fp8_kernels import GpuFp8Linear
from fmha_serve.models.one_prompt import OnePrompt
from fmha_serve.models.products import fp8
from fmha_serve.models.products.fp8_scales import FP8, Scales
from fmha_serve.models.products.linear import Norm
from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.models.test_calibration import edit, run
from tests.models.tiny_models import save_tiny_model
from tests.server.process import write_config

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")


def compressed(strategy, **more):
    side = {"type": "float", "num_bits": 8}
    group = {"weights": side | {"strategy": strategy} | more, "input_activations": side}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
WHOLE = 1000
# The config, the name of the scales, the outputs and inputs that share one, and the name of an input scale.
FORMATS = {
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        "weight_scale",
        (WHOLE, WHOLE),
        "input_scale",
    ),
    "static": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        "weight_scale_inv",
        (WHOLE, WHOLE),
        "activation_scale",
    ),
    "blocks": (BLOCKS, "weight_scale_inv", (128, 128), None),
    "compressed-channel": (compressed("channel"), "weight_scale", (1, WHOLE), None),
    "compressed-block": (compressed("block", block_structure=[128, 128]), "weight_scale", (128, 128), None),
}


def quantize(matrix, rows, columns):
    """Tile by tile: the codes, the scales, and the matrix that they stand for."""
    tiles = [band.split(columns, 1) for band in matrix.detach().float().split(rows)]
    scales = [[tile.abs().max().clamp_min(1e-12) / 448 for tile in band] for band in tiles]
    spread = torch.tensor(scales).repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    spread = spread[: matrix.shape[0], : matrix.shape[1]]
    codes = (matrix / spread).to(FP8)
    return codes, torch.tensor(scales), codes.float() * spread


def save_fp8_model(folder, name, left_out=("layers.1.mlp.down_proj",), **sizes):
    """Gives transformers' model of the same matrices, which rounds the same activations."""
    declared, scale_name, (rows, columns), input_scale = FORMATS[name]
    model = save_tiny_model(
        "llama-biased-linear", folder, {"hidden_size": 192, "intermediate_size": 160} | sizes
    )
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for key, module in model.named_modules():
        if key.endswith("_proj") and not key.endswith(left_out):
            # So that a scale that lands on a neighbour's rows or columns shows.
            module.weight.data[:128, :128] *= 0.3 if "k_proj" in key or "up_proj" in key else 0.6
            module.weight.data *= 0.2 if "k_proj" in key else 1
            tensors[f"{key}.weight"], scales, module.weight.data = quantize(module.weight.data, rows, columns)
            tensors[f"{key}.{scale_name}"] = scales.squeeze() if rows == WHOLE else scales
            tensors |= {f"{key}.{input_scale}": torch.tensor(0.02)} if input_scale else {}
            module.register_forward_pre_hook(lambda _, given: quantize(given[0][0], 1, columns)[2][None])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": declared}))
    return model


def load(folder, *kv_dtypes, is_dummy=False):
    config = read_model_config(str(folder))
    assert config.unserved() == []
    layers = [CachedLayer(i, config.layers()[i], dtype) for i, dtype in enumerate(kv_dtypes)]
    with open_weights(
        str(folder), None, config.quantization, torch.float32, DEVICE, is_dummy=is_dummy
    ) as weights:
        return calibrate(Decoder(config, weights), layers)


def error(actual, expected):
    return float((actual.cpu().double() - expected.cpu()).norm() / expected.cpu().double().norm())


@torch.no_grad()
def error_of_logits(ours, reference):
    tokens = torch.tensor(random_prompts(12)[0], device=DEVICE)
    hidden = ours.forward(tokens, torch.arange(12, device=DEVICE), OnePrompt(ours, 12))
    return error(ours.logits(hidden), reference(tokens[None].cpu()).logits[0])


# Rounding to FP8 turns a GPU's last-digit differences into a few percent, layer by layer.
LOGIT_ERROR = 0.08 if HAS_GPU else 0.01


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_transformers(name, tmp_path):
    reference = save_fp8_model(tmp_path, name)
    ours = load(tmp_path)
    assert ours.layers[0].attention.qkv.weight.dtype == FP8
    assert error_of_logits(ours, reference) < LOGIT_ERROR


@pytest.mark.parametrize("cause", ["an older GPU", "half of a fused product"])
def test_what_cannot_run_in_fp8_is_expanded(cause, tmp_path, monkeypatch):
    left_out = ("k_proj", "o_proj", "up_proj", "down_proj") if "half" in cause else ()
    monkeypatch.setattr(fp8, "has_fp8_products", lambda device: bool(left_out))
    reference = save_fp8_model(tmp_path, "blocks", left_out)
    for module in reference.modules():
        module._forward_pre_hooks.clear()
    assert error_of_logits(load(tmp_path), reference) < 1e-4


@pytest.mark.parametrize(("name", "left_out"), [("blocks", ()), ("modelopt", ("o_proj",))])
def test_a_quantized_cache_gets_values_in_range_and_changes_nothing_else(name, left_out, tmp_path):
    save_fp8_model(tmp_path, name, left_out)
    prefix = "model.layers.0.self_attn.v_proj."
    edit(tmp_path, lambda it: [it[prefix + each].mul_(1e-3) for each in (FORMATS[name][1], "bias")])
    model = load(tmp_path, Dtype.NVFP4, Dtype.FP8)
    hidden, cached = run(model)
    assert all(4 < values.abs().max() / model.kv_scales[i][1] < 32 for i, (_, values) in enumerate(cached))
    assert error(hidden, run(load(tmp_path))[0]) < LOGIT_ERROR


@pytest.mark.parametrize("name", ["blocks", "modelopt"])
def test_random_weights_follow_the_declared_format(name, tmp_path):
    save_fp8_model(tmp_path, name)
    model = load(tmp_path, is_dummy=True)
    qkv = model.layers[0].attention.qkv
    assert (qkv.weight.dtype, qkv.scales.num_spans) == (FP8, 2 if name == "blocks" else 1)
    assert 0.8 < qkv(torch.randn(50, 192, device=DEVICE)).std() < 1.2


@pytest.mark.parametrize(
    "declared",
    [
        {"ignored_layers": ["model.layers.1.self_attn.o_proj", "layers.0.self"]},
        {"modules_to_not_convert": ["layers.1.self_attn"]},
        {"exclude_modules": ["model.layers.1*"]},
        {"ignore": ["re:.*[1-9].self_attn"]},
    ],
)
def test_random_weights_leave_out_the_declared_layers(declared, tmp_path):
    write_config(tmp_path, quantization_config={"quant_method": "fp8"} | declared)
    layers = load(tmp_path, is_dummy=True).layers
    assert [layer.attention.output.weight.dtype for layer in layers] == [FP8, torch.float32]


def test_a_bad_pattern_of_layers_is_named(tmp_path):
    write_config(tmp_path, quantization_config={"quant_method": "fp8", "ignore": ["re:(mlp"]})
    with pytest.raises(ConfigError, match=r"'\(mlp', which is no regular expression"):
        load(tmp_path, is_dummy=True)


def test_the_engine_serves_an_fp8_checkpoint(tmp_path):
    reference = save_fp8_model(tmp_path, "blocks")
    [prompt] = random_prompts(12)
    [result] = generate(
        start_engine(tmp_path, max_num_tokens=8, max_batch_size=2), [prompt], greedy(1, logprobs=0)
    )
    expected = reference(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    assert result.logprobs[0].logprob == pytest.approx(expected.max().item(), abs=0.02)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (None, "lack .*up_proj.weight_scale"),
        (torch.ones(3, 3), r"shape \[3, 3\]"),
        (-torch.ones(1), "positive"),
    ],
)
def test_faulty_scales_are_named(tmp_path, scales, message):
    save_fp8_model(tmp_path, "modelopt")
    name = "model.layers.0.mlp.up_proj.weight_scale"
    edit(tmp_path, lambda it: it.pop(name) if scales is None else it.update({name: scales}))
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)


@pytest.fixture
def exact_fp8_in_the_interpreter(monkeypatch):
    """Its own rounding to FP8 drops a carry into the exponent."""
    convert = interpreter._convert_float

    def by_torch(data, source, target, rounding):
        if not target.is_fp8():
            return convert(data, source, target, rounding)
        return torch.from_numpy(np.array(data)).to(FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", by_torch)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.usefixtures("exact_fp8_in_the_interpreter")
@pytest.mark.parametrize("tile", [(1, 4096), (128, 128), (1, 128)])
@pytest.mark.parametrize("num_tokens", [3, 33, 131])
def test_the_kernels_match_the_matrices(tile, num_tokens):
    dtype, (outputs, inputs) = (torch.bfloat16, (640, 1024)) if HAS_GPU else (torch.float32, (136, 336))
    torch.manual_seed(0)
    codes, scales, matrix = quantize(torch.randn(outputs, inputs) * torch.rand(inputs).sort().values, *tile)
    values = (torch.randn(num_tokens, inputs) * torch.randn(num_tokens, 1).exp()).to(dtype)
    values[0], values[1] = torch.nan, 0  # a padding row harms no other, and zeros need no scale
    bias, gain, residual = torch.randn(outputs), torch.randn(inputs), torch.randn(num_tokens, outputs)
    bias, gain, residual = bias.to(dtype), gain.to(dtype), residual.to(dtype)
    linear = GpuFp8Linear(codes.to(DEVICE), Scales(scales.to(DEVICE), tile[0]), bias.to(DEVICE))

    def expected(given):
        return quantize(given[1:], 1, tile[1])[2] @ matrix.T + bias

    normed = torch.nn.functional.rms_norm(values.float(), (inputs,), gain.float(), 1e-5)
    assert error(linear.normed(values.to(DEVICE), Norm(gain.to(DEVICE), 1e-5))[1:], expected(normed)) < 0.01
    total = residual.to(DEVICE, copy=True)
    linear.add_to(total, values.to(DEVICE))
    assert error(total[1:], residual[1:] + expected(values)) < 0.01
    assert linear(values[:0].to(DEVICE)).shape == (0, outputs)
