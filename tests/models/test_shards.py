"""What each rank reads of a checkpoint, and which layouts are refused."""

import re
from collections import Counter
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from fmha_serve.core.collectives import connect
from fmha_serve.core.errors import ConfigError
from fmha_serve.core.mapping import Share
from fmha_serve.models.checkpoint import tensor_files
from fmha_serve.models.checkpoint.weights import Checkpoint
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.mtp import MtpModel
from fmha_serve.models.sharding import column_unit, unsplittable
from tests.models import deepseek_models, expert_models
from tests.models.published import quantized, save, unfused
from tests.models.thread_ranks import GPT_OSS_LAYOUTS, R1_LAYOUTS, every_rank, layout

CPU = torch.device("cpu")
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """The published heads, width of experts and format. The rest is small."""
    sizes = {"hidden_size": 32, "intermediate_size": 2880, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "layer_types": ["full_attention"]}
    folder = tmp_path_factory.mktemp("gpt-oss")
    with mock.patch.dict(expert_models.GPT_OSS, sizes | heads):
        expert_models.save_gpt_oss(folder, "mxfp4")
    return folder


@pytest.fixture(scope="module")
def r1(tmp_path_factory):
    """A dense layer, and an MTP layer with experts of the published width, in NVFP4."""
    keys = deepseek_models.V3 | {"hidden_size": 16, "num_hidden_layers": 1, "kv_lora_rank": 16}
    keys |= {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 16}
    keys |= {"n_routed_experts": 16, "moe_intermediate_size": 2048}
    model = deepseek_models.build(keys)
    tensors = unfused(model) | deepseek_models.Mtp(model, keys).tensors()
    stored = quantized(tensors, {r"(mlp.*|o)_proj\.weight$": "nvfp4"})
    return save(tmp_path_factory.mktemp("r1"), keys | NVFP4, stored)


def load_rank(folder, mapping):
    """The tensors that it reads with the part of each, and the bytes that it takes from the file."""
    config, path = read_model_config(str(folder)), folder / "model.safetensors"
    assert not unsplittable(config, mapping)
    weights = Checkpoint([path], torch.float32, CPU, ranks=connect(mapping, lambda members: None))
    name_at = {stored.start: name for name, stored in tensor_files.list_tensors(path).items()}
    parts, taken, read, stage = {}, [], weights._files._read, tensor_files._stage

    def recording(pairs):
        read(pairs := list(pairs))
        for stored, (tensor, shape) in pairs:
            assert name_at[stored.start] not in parts
            if tensor.numel():
                parts[name_at[stored.start]] = (
                    tensor.clone(),
                    tuple(Share.of(size).as_slice for size in shape),
                )

    def counting(file, start, stride, staged):
        taken.append(staged.nbytes)
        return stage(file, start, stride, staged)

    with (
        mock.patch.object(weights._files, "_read", recording),
        mock.patch.object(tensor_files, "_stage", counting),
    ):
        decoder = Decoder(config, weights)
        if config.mtp_layers() and mapping.is_last_stage:
            MtpModel(weights, decoder, 1)
    return parts, sum(taken)


def copies_of(name, mapping):
    """How many ranks should hold each value of the named tensor."""
    if re.search(r"\.shared_head\.head|layers.*embed_tokens", name):  # the MTP layer takes the target's
        return 0
    if ".experts." in name:
        return mapping.moe_tp if name.endswith("scale_2") else 1
    is_split = re.search(r"(\.[qkvo]|[qv]_b|gate|up|down)_proj\.(?!weight_scale_2)|sinks|lm_head", name)
    return mapping.dp if is_split else mapping.world_size


@pytest.mark.parametrize(
    ("model", "name"),
    [*(("gpt_oss", name) for name in GPT_OSS_LAYOUTS), *(("r1", name) for name in R1_LAYOUTS)],
)
def test_ranks_read_their_slices_and_together_each_value_once(request, model, name):
    folder = request.getfixturevalue(model)
    stored = load_file(folder / "model.safetensors")
    counts = {key: torch.zeros(tensor.shape, dtype=torch.int8) for key, tensor in stored.items()}
    for mapping in every_rank(name):
        parts, num_bytes = load_rank(folder, mapping)
        for key, (tensor, where) in parts.items():
            own = stored[key][where]
            assert tensor.view(-1).view(torch.uint8).equal(own.flatten().view(torch.uint8)), key
            counts[key][where] += 1
            num_bytes -= own.nbytes
        assert num_bytes == 0
    for key, count in counts.items():
        assert count.min() == count.max() == copies_of(key, layout(name)), key


def test_a_stage_reads_only_its_layers(tmp_path):
    expert_models.save_qwen3_moe(tmp_path)
    first, last = (
        {key.split(".")[2] if ".layers." in key else key for key in load_rank(tmp_path, mapping)[0]}
        for mapping in every_rank("tp1_pp2")
    )
    assert first == {"model.embed_tokens.weight", "0", "1"}
    assert last == {"2", "model.norm.weight", "lm_head.weight"}


@pytest.mark.parametrize(
    ("model", "names"),
    [("gpt-oss-120b", GPT_OSS_LAYOUTS), ("DeepSeek-R1", R1_LAYOUTS)],
    ids=["gpt-oss", "R1"],
)
def test_each_head_expert_and_column_of_a_published_model_is_on_one_rank(published_configs, model, names):
    config = read_model_config(str(published_configs / "models" / model))
    attention, experts = config.layers()[-1], config.feed_forward(config.num_hidden_layers - 1)
    block = config.quantization.block
    for name in names:
        assert not unsplittable(config, layout(name))
        heads, blocks = Counter(), Counter()
        for mapping in every_rank(name):
            heads.update((mapping.dp_rank, head) for head in mapping.heads(attention).members)
            columns = mapping.expert_columns(experts.width, column_unit(config))
            assert columns.start % block == columns.stop % block == 0
            own = mapping.experts(experts.num_experts).members
            blocks.update((expert, column) for expert in own for column in columns.members[::block])
        assert list(heads.values()) == [1] * attention.num_heads * layout(name).dp
        assert list(blocks.values()) == [1] * (experts.num_experts * experts.width // block)


@pytest.mark.parametrize(
    ("model", "name", "changes", "fault"),
    [
        ("DeepSeek-R1", "tp32", {}, "experts 2048 wide .* moe_tensor_parallel_size must be at most 16"),
        ("DeepSeek-R1", "tp32_ep32", {}, "an MLP 2048 wide .* --enable_attention_dp"),
        ("DeepSeek-R1", "tp128_ep128", {"v_head_dim": 64}, "64 inputs would cut a block of 128"),
        ("gpt-oss-20b", "dep64", {}, "32 experts .moe_expert_parallel_size"),
        ("Qwen3-0.6B", "tp1_pp29", {}, "28 layers .pipeline_parallel_size"),
    ],
)
def test_a_split_that_leaves_a_rank_nothing_or_cuts_a_block_is_refused(
    published_configs, model, name, changes, fault
):
    config = read_model_config(str(published_configs / "models" / model), None, changes)
    assert re.search(f"the layout {name} with .*{fault}", "\n".join(unsplittable(config, layout(name))))


def test_the_adapter_takes_one_rank(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    save(tmp_path, {"architectures": ["OlmoForCausalLM"], "model_type": "olmo", **sizes}, {})
    config = read_model_config(str(tmp_path))
    assert not unsplittable(config, layout("tp1"))
    assert unsplittable(config, layout("tp2")) == [
        "OlmoForCausalLM on 2 ranks (the transformers adapter takes one)"
    ]


def open_matrices(folder, format):
    """Two stored projections of [384, 320], and the numbers that they stand for."""
    noise = torch.Generator().manual_seed(0)
    matrices = {f"{name}.weight": torch.randn(384, 320, generator=noise) for name in "ab"}
    stored = quantized(matrices, {"weight": format if format != "fp8 by row" else None})
    if format == "fp8 by row":
        for name, matrix in matrices.items():
            stored[name] = matrix.to(torch.float8_e4m3fn)
            stored[f"{name}_scale"] = torch.rand(384, 1, generator=noise)
            matrix.copy_(stored[name].float() * stored[f"{name}_scale"])
    return Checkpoint(
        [save(folder, {}, stored) / "model.safetensors"], torch.float32, CPU
    ), *matrices.values()


@pytest.mark.parametrize("format", [None, "fp8", "fp8 by row", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("chunk_bytes", [96, 5000])  # less than a row's part, and several rows
def test_a_share_of_a_matrix_is_the_slice_of_the_whole(tmp_path, monkeypatch, format, chunk_bytes):
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", chunk_bytes)
    weights, first, second = open_matrices(tmp_path, format)
    for rows, columns in [((128, 256), (0, 128)), ((100, 140), (128, 320)), ((376, 384), (0, 320))]:
        outputs, inputs = Share(384, *rows), Share(320, *columns)
        own = [each[outputs.as_slice, inputs.as_slice] for each in (first, second)]
        matrix = weights.read_matrix(dict.fromkeys("ab", outputs), inputs)
        torch.testing.assert_close(matrix.decode(), torch.cat(own), rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_a_block_that_the_config_does_not_declare_is_not_cut_either(tmp_path, format):
    weights, *_ = open_matrices(tmp_path, format)
    with pytest.raises(ConfigError, match="would cut such a block: a rank has the inputs 0 to 80"):
        weights.read_matrix({"a": 384}, Share(320, 0, 80))


def test_a_file_that_is_cut_short_under_a_ranks_columns_is_reported(tmp_path):
    weights, *_ = open_matrices(tmp_path, None)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(10000)
    with pytest.raises(ConfigError, match="it ends early"):
        weights.read_matrix({"b": 384}, Share(320, 0, 160))
