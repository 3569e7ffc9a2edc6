"""The published weight formats, against encoders that share no code with them. On a GPU, if there is one."""

import gzip

import pytest
import torch

from fmha_serve.core.errors import ConfigError
from fmha_serve.models.checkpoint.weights import Checkpoint, RandomWeights
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.model_config import Quantization
from fmha_serve.models.products.matrix import WeightFormat
from tests.models.published import quantized, save

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BITS = {"fp8": 8.3, "mxfp8": 8.25, "mxfp4": 4.25, "nvfp4": 4.7}
EXPERTS, INPUTS = 3, 160


def experts(rows):
    return [{f"experts.{number}.{part}": rows for part in ("w1", "w3")} for number in range(EXPERTS)]


def stored(folder, formats, rows=128, changes=None):
    """The checkpoint, and its matrices. They differ in size, so that a neighbour's scale shows."""
    torch.manual_seed(0)
    names = [f"language_model.{name}.weight" for expert in experts(rows) for name in expert]
    matrices = {name: torch.randn(rows, INPUTS) * 3**size for size, name in enumerate(names)}
    changes = {f"language_model.{name}": tensor for name, tensor in (changes or {}).items()}
    tensors = {
        name: each for name, each in (quantized(matrices, formats) | changes).items() if each is not None
    }
    weights = Checkpoint([save(folder, {}, tensors) / "model.safetensors"], torch.float32, DEVICE)
    return weights, torch.cat(list(matrices.values())).view(EXPERTS, 2 * rows, INPUTS)


@pytest.mark.parametrize("rows", [128, 136])
@pytest.mark.parametrize("format", BITS)
def test_a_stack_stays_compressed_and_stands_for_what_was_encoded(tmp_path, format, rows):
    weights, expected = stored(tmp_path, {"": format}, rows)
    stack = weights.read_experts(experts(rows), INPUTS)
    assert (stack.format, stack.shape) == (format, expected.shape)
    assert 8 * stack.nbytes <= (BITS[format] + 0.2) * expected.numel()
    torch.testing.assert_close(stack.decode().cpu(), expected, atol=0, rtol=1e-6)
    assert torch.equal(stack[2].decode(), stack.decode()[2])


def test_parts_in_different_formats_are_decoded_to_one_plain_matrix(tmp_path):
    weights, expected = stored(tmp_path, {r"0\.w1": "nvfp4", r"1\.w3": "mxfp8", r"2\.": "fp8"})
    stack = weights.read_experts(experts(128), INPUTS)
    assert stack.format is WeightFormat.PLAIN
    torch.testing.assert_close(stack.values.cpu(), expected, atol=0, rtol=1e-6)


def filled(byte, groups, dtype=torch.uint8):
    return torch.full((128, groups), byte, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("format", "tensor", "value", "message"),
    [
        ("mxfp8", "weight_scale_inv", filled(255, 5), "is not usable"),
        ("mxfp8", "weight_scale_inv", filled(127, 10), r"has the shape \[128, 10\].*\[128, 5\]"),
        ("mxfp4", "weight_scale", filled(1, 10, torch.float8_e4m3fn), "is stored as F8_E4M3"),
        ("mxfp4", "weight_packed", filled(0, INPUTS), r"has the shape \[128, 160\]"),
        ("nvfp4", "weight_scale", filled(0x7F, 10, torch.float8_e4m3fn), "is not usable"),
        ("nvfp4", "weight_scale_2", torch.tensor(torch.nan), "is not usable"),
        ("nvfp4", "weight_scale_2", torch.ones(2), r"has the wrong shape, \[2\]"),
        ("nvfp4", "weight_scale_2", None, "Check that the checkpoint is complete"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, format, tensor, value, message):
    weights, _ = stored(tmp_path, {"": format}, changes={f"experts.1.w3.{tensor}": value})
    with pytest.raises(ConfigError, match=rf"experts\.1\.w3\.{tensor}\b.*{message}"):
        weights.read_experts(experts(128), INPUTS)


@pytest.mark.parametrize("rows", [128, 136])
@pytest.mark.parametrize("format", BITS)
def test_random_weights_have_a_checkpoints_layout_and_keep_the_magnitude(tmp_path, format, rows):
    random = RandomWeights(torch.float32, DEVICE, Quantization(weights=format, has_blocks=True))
    ours, real = (
        each.read_experts(experts(rows), INPUTS) for each in (random, stored(tmp_path, {"": format}, rows)[0])
    )
    assert (ours.format, ours.rows_per_scale, ours.nbytes) == (real.format, real.rows_per_scale, real.nbytes)
    assert ours.decode().norm(dim=-1).mean().item() == pytest.approx(1, abs=0.05)


def test_a_width_that_the_groups_do_not_divide_is_refused():
    with pytest.raises(ConfigError, match=r"each 32 inputs.*a matrix with 48"):
        RandomWeights(torch.float32, DEVICE, Quantization(weights="mxfp4")).read_matrix({"up": 8}, 48)


@pytest.mark.parametrize(
    ("model", "module", "format"),
    [
        ("DeepSeek-R1", "mlp.experts.7.up_proj", "fp8"),
        ("gpt-oss-20b", "mlp.experts.down_proj", "mxfp4"),
        ("gpt-oss-20b", "self_attn.q_proj", "plain"),
        ("Kimi-K3", "block_sparse_moe.experts.7.w1", "mxfp4"),
        ("Kimi-K3", "block_sparse_moe.shared_experts.up_proj", "plain"),
        ("MiniMax-M3", "self_attn.q_proj", "plain"),
        ("MiniMax-M3-MXFP8", "block_sparse_moe.experts.7.w1", "mxfp8"),
        ("MiniMax-M3-MXFP8", "block_sparse_moe.gate", "plain"),
    ],
)
def test_published_configs_declare_each_modules_format(published_configs, model, module, format):
    config = read_model_config(str(published_configs / "models" / model))
    assert config.quantization.format_of(f"model.layers.9.{module}") == format


def test_the_whole_table_of_a_mixed_checkpoint_is_read(published_configs, tmp_path):
    packed = published_configs / "models" / "MiniMax-M3-NVFP4" / "config.json.gz"
    (tmp_path / "config.json").write_bytes(gzip.decompress(packed.read_bytes()))
    config = read_model_config(str(tmp_path))
    modules = "self_attn.index_k_proj", "block_sparse_moe.experts.127.w2", "block_sparse_moe.gate"
    formats = [config.quantization.format_of(f"model.layers.59.{module}") for module in modules]
    assert (formats, config.unserved()) == (["mxfp8", "nvfp4", "plain"], [])
