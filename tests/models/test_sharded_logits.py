"""Every family gives the same logits in any layout as on one rank. On a GPU, if any, which the ranks share.

Each rank sees its whole prompt here. Under Helix that leaves out the merge, which has tests of its own.
"""

import threading
from functools import cache, partial
from unittest import mock

import pytest
import torch

from fmha_serve.core.case import Dtype
from fmha_serve.core.collectives import Group
from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.models import gathered_experts
from fmha_serve.models.calibration import calibrate, forward_in_stages
from fmha_serve.models.checkpoint.weights import Checkpoint, RandomWeights
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.eagle3 import EagleModel
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.feed_forward import load_feed_forward
from fmha_serve.models.mtp import MtpModel
from fmha_serve.models.one_prompt import OnePrompt
from fmha_serve.models.products.split_products import summed
from fmha_serve.models.sharding import unsplittable
from tests.engine.eagle_reference import Reference
from tests.models import deepseek_models, expert_models
from tests.models.kimi_reference import K3
from tests.models.published import quantized, save
from tests.models.test_kimi import K3_TEXT, save_kimi_linear
from tests.models.thread_ranks import layout, on_every_rank
from tests.models.tiny_models import VOCAB_SIZE, save_tiny_model

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if ON_GPU else (torch.device("cpu"), torch.float32)
# torch loads its CUDA solvers at their first use, and fails if two threads make it at once.
torch.linalg.solve_triangular(*torch.ones(2, 1, 1, device=DEVICE), upper=False)
TOKENS = torch.randint(VOCAB_SIZE, (400,), generator=torch.Generator().manual_seed(0))


def save_deepseek(keys, folder, **options):
    keys = keys | {"num_attention_heads": 4, "num_key_value_heads": 4}
    model = deepseek_models.build(keys)
    more = deepseek_models.Mtp(model, keys).tensors() if "num_nextn_predict_layers" in keys else None
    deepseek_models.publish(model, keys, folder, more=more, **options)


def save_k3(folder):
    config = {"architectures": ["KimiK3ForConditionalGeneration"], "text_config": K3_TEXT}
    save(folder, config, quantized(K3(K3_TEXT).tensors, {r"\.experts\.": "mxfp4"}))


def save_gpt_oss(folder, format=None):
    with mock.patch.dict(expert_models.GPT_OSS, intermediate_size=160):  # five blocks, so ranks differ
        expert_models.save_gpt_oss(folder, format)


def save_llama(folder):
    model = save_tiny_model("llama-biased-linear", folder, {"vocab_size": VOCAB_SIZE + 5})
    Reference(model, (0, 1, 2), head_ids=torch.arange(0, VOCAB_SIZE, 3)).save(folder / "eagle")


WIDE = {"intermediate_size": 320, "moe_intermediate_size": 256}  # the first ends in part of a block
SAVERS = {
    "llama": save_llama,
    "qwen3-tied": partial(save_tiny_model, "qwen3-tied-window"),
    "qwen2": partial(save_tiny_model, "qwen2-window"),
    "mistral": partial(save_tiny_model, "mistral-window"),
    "qwen3-moe": expert_models.save_qwen3_moe,
    "gpt-oss": save_gpt_oss,
    "gpt-oss-mxfp4": partial(save_gpt_oss, format="mxfp4"),
    "m3-nvfp4": partial(expert_models.save_m3, format="nvfp4"),
    "v2-lite": partial(save_deepseek, deepseek_models.V2_LITE),
    "v3": partial(save_deepseek, deepseek_models.V3),
    "v3-fp8": partial(save_deepseek, deepseek_models.V3 | WIDE, fp8=True),
    "kimi-linear": save_kimi_linear,
    "k3": save_k3,
}
LAYOUTS = {
    "llama": "tp2 tp4 tp2_pp2 tp2_cp2 dep2",
    "qwen3-tied": "tp2 tp2_pp2",
    "qwen2": "tp4",
    "mistral": "tp2",
    "qwen3-moe": "tp4_moetp2_ep2 dep3 dep2_pp3",
    "gpt-oss": "tp2 dep2_moetp2",
    "gpt-oss-mxfp4": "tp4 tp2_ep2 tp4_moetp2_ep2 dep4",
    "m3-nvfp4": "tp2 dep2",
    "v2-lite": "tp4",
    "v3": "tp2 tp4_ep4 tp1_cp4 dep4_moetp2_ep2 dep2_cp2",
    "v3-fp8": "tp2",
    "kimi-linear": "tp2 tp1_pp3",
    "k3": "tp4_moetp2_ep2 dep2 tp2_cp2_ep4 dep2_cp2 tp2_pp2 tp1_pp5",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def folder_of(model):
        folder = tmp_path_factory.mktemp(model)
        SAVERS[model](folder)
        return folder

    def once(model):
        with lock:  # ranks that ask at the same time would each save another model
            return folder_of(model)

    lock = threading.Lock()
    return once


def opened(folder, ranks):
    config = read_model_config(str(folder))
    assert not unsplittable(config, ranks.mapping)
    return config, Checkpoint([folder / "model.safetensors"], DTYPE, DEVICE, ranks=ranks)


def prompt_of(ranks, length):
    """Each data-parallel rank has one of its own, and the second's is a lone token."""
    number = ranks.mapping.dp_rank
    ranks.current.most_rows, own = length, 1 if number == 1 else max(1, length - number)
    return TOKENS[number:][:own].to(DEVICE), torch.arange(own, device=DEVICE)


def logits_of(decoder, tokens, positions):
    hidden = forward_in_stages(decoder, tokens, positions, OnePrompt(decoder, len(tokens)))
    return None if decoder.outgoing_width else decoder.logits(hidden)


def assert_as_on_one_rank(name, load, length=24, is_rounded=ON_GPU):
    """`load(ranks)` gives a function from tokens and positions to logits, or to None in an earlier stage."""

    def work(ranks):
        run, prompt = load(ranks), prompt_of(ranks, length)
        return ranks.mapping, prompt, run(*prompt)

    results = [result for result in on_every_rank(name, work) if result[2] is not None]
    assert len(results) == layout(name).stage_size
    (one_rank,), first = on_every_rank("tp1", load), {}
    for mapping, prompt, logits in results:
        assert logits.equal(first.setdefault(mapping.dp_rank, logits))  # or ranks would pick other tokens
        with torch.inference_mode():
            expected = one_rank(*prompt)
        if is_rounded:  # a near tie between experts can go either way, so some tokens may differ
            ours, theirs = (each.float().nan_to_num(neginf=0) for each in (logits, expected))
            assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < 0.05
        else:
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def decoder_in(folder):
    return lambda ranks: partial(logits_of, Decoder(*opened(folder, ranks)))


@pytest.mark.parametrize(
    ("model", "name"), [(model, name) for model, names in LAYOUTS.items() for name in names.split()]
)
def test_logits(saved, model, name):
    # M3's prompt has more blocks than its index picks. FP8 products round their inputs.
    length, is_rounded = 400 if "m3" in model else 24, ON_GPU or "fp8" in model
    assert_as_on_one_rank(name, decoder_in(saved(model)), length, is_rounded)


@pytest.mark.parametrize("name", ["tp2", "tp2_ep2", "dep2"])
def test_a_lone_token(saved, name):
    assert_as_on_one_rank(name, decoder_in(saved("gpt-oss-mxfp4")), length=1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tp4", "tp8", "tp4_moetp2_ep2"])
def test_gpt_oss_experts_of_the_published_width(tmp_path, name):
    """Its 90 blocks go evenly into neither 4 nor 8 ranks."""
    width, count, noise = 2880, 8, torch.Generator().manual_seed(0)
    draw, codes = (
        partial(torch.randn, generator=noise),
        partial(torch.randint, generator=noise, dtype=torch.uint8),
    )
    tensors = {"l.mlp.router.weight": draw(count, width) / 50, "l.mlp.router.bias": draw(count)}
    for part, outputs in (("gate_up", 2 * width), ("down", width)):
        tensors[f"l.mlp.experts.{part}_proj_blocks"] = codes(256, (count, outputs, 90, 16))
        tensors[f"l.mlp.experts.{part}_proj_scales"] = codes(118, 121, (count, outputs, 90))
        tensors[f"l.mlp.experts.{part}_proj_bias"] = draw(count, outputs)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 8}
    declared = {"architectures": ["GptOssForCausalLM"], "quantization_config": {"quant_method": "mxfp4"}}
    save(tmp_path, expert_models.GPT_OSS | sizes | declared, tensors)
    values = draw(65, width).to(DEVICE, DTYPE)

    def work(ranks):
        add_to = summed(load_feed_forward(*opened(tmp_path, ranks), "l", 0).add_to, ranks.tensor)
        out = torch.zeros_like(values)
        for rows in (slice(64, None), slice(64)):
            add_to(out[rows], values[rows], None)
        return out.float()

    (expected,), (ours, *_) = on_every_rank("tp1", work), on_every_rank(name, work)
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.015


def test_many_gathered_rows_go_through_the_experts_in_pieces(saved, monkeypatch):
    monkeypatch.setattr(gathered_experts, "MOST_ROWS", 10)
    assert_as_on_one_rank("dep2", decoder_in(saved("k3")))


def test_nan_in_one_ranks_rows_reaches_no_other_rank(saved):
    def load(ranks):
        decoder = Decoder(*opened(saved("qwen3-moe"), ranks))
        decoder.embedding[:] = torch.nan if ranks.mapping.rank else decoder.embedding
        return logits_of(decoder, *prompt_of(ranks, 8))

    sound, spoilt = on_every_rank("dep2", load)
    assert sound.isfinite().all()
    assert spoilt.isnan().all()


@pytest.mark.parametrize(
    ("model", "name", "widths"),
    [
        ("v3", "tp1", []),
        ("v3", "tp2", [64] * 4 + [VOCAB_SIZE // 2]),
        ("v3", "dep2", [64, 2 * 64]),  # its first layer is dense
        ("llama", "dep2", []),
        ("k3", "tp2", [64] * 6 + [64, 128, 64] * 2 + [VOCAB_SIZE // 2]),
        ("k3", "dep2", [64, 128, 2 * 128] * 2),
        ("k3", "tp1_pp2", [3 * 64]),  # two snapshots and the running sum
    ],
)
def test_the_values_that_a_rank_hands_to_collectives_for_each_token(saved, monkeypatch, model, name, widths):
    """docs/sharding.md works out its figures from these."""
    handed, call = [], Group._call

    def counting(group, collective, out, own):
        if not group.index:
            handed.append(own.numel() // 4)
        call(group, collective, out, own)

    monkeypatch.setattr(Group, "_call", counting)
    prompt = TOKENS[:4].to(DEVICE), torch.arange(4, device=DEVICE)
    load = decoder_in(saved(model))
    on_every_rank(name, lambda ranks: load(ranks)(*prompt))
    assert handed == widths


@pytest.mark.parametrize("name", ["tp2_ep2", "dep2", "tp2_pp2"])
def test_the_mtp_layer(saved, name):
    def load(ranks):
        config, weights = opened(saved("v3"), ranks)
        target = Decoder(config, weights)
        mtp = MtpModel(weights, target, len(TOKENS)) if ranks.mapping.is_last_stage else None

        def run(tokens, positions):
            attention = OnePrompt(target, len(tokens))
            features = forward_in_stages(target, tokens, positions, attention)
            if mtp is None:
                return None
            mtp.features[: len(tokens)] = features
            attention._specs[config.num_hidden_layers] = attention._specs[0]
            return mtp.logits(mtp.forward(tokens.roll(-1), positions, attention))

        return run

    assert_as_on_one_rank(name, load)


@pytest.mark.parametrize("name", ["tp2", "tp4"])
def test_eagle3(saved, name):
    def load(ranks):
        target = Decoder(*opened(saved("llama"), ranks))
        eagle = EagleModel(*opened(saved("llama") / "eagle", ranks), target, (0, 1, 2), len(TOKENS))

        def run(tokens, positions):
            eagle.run_target(tokens, positions, OnePrompt(target, len(tokens)))
            eagle.take_target_features(len(tokens))
            return eagle.logits(eagle.forward(tokens.roll(-1), positions, OnePrompt(eagle, len(tokens))))

        return run

    assert_as_on_one_rank(name, load)


@pytest.mark.parametrize(
    ("model", "name"), [("llama", "tp4"), ("llama", "tp2_pp2"), ("llama", "tp1_cp2"), ("gpt-oss", "dep2")]
)
def test_calibration_changes_no_logit_and_is_the_same_across_a_context(saved, model, name):
    cached = {}

    def load(ranks):
        decoder = Decoder(*opened(saved(model), ranks))
        if ranks.mapping.world_size > 1:
            # Only the last layer's cache is quantized, so an earlier stage has to join in for its sake.
            last = [CachedLayer(1, layer.spec, Dtype.FP8) for layer in decoder.layers if layer.index == 1]
            calibrate(decoder, last)
            assert bool(last) == (decoder.layers[-1].attention.transform is not None)
            observer = OnePrompt(
                decoder, 8, lambda _, query, *both: cached.update({ranks.mapping.rank: both})
            )
            forward_in_stages(decoder, TOKENS[:8].to(DEVICE), torch.arange(8, device=DEVICE), observer)
        return partial(logits_of, decoder)

    assert_as_on_one_rank(name, load)
    if layout(name).cp > 1:
        assert all(map(torch.equal, cached[0], cached[1]))


@pytest.mark.skipif(ON_GPU, reason="BF16 sums differ by more than this looks for")
@pytest.mark.parametrize("scales", [None, (0.001, 0.001)], ids=["no scales", "the checkpoint's"])
def test_split_heads_are_cached_as_on_one_rank(saved, scales):
    """Otherwise a quantized cache would round other numbers in each layout, and give other tokens."""

    def cached(ranks):
        decoder, seen = Decoder(*opened(saved("llama"), ranks)), []
        for layer in decoder.layers:
            layer.attention.kv_scales = scales
        calibrate(decoder, [CachedLayer(layer.index, layer.spec, Dtype.FP8) for layer in decoder.layers])
        observer = OnePrompt(decoder, 8, lambda _, query, *both: seen.append(torch.stack(both)))
        decoder.forward(TOKENS[:8], torch.arange(8), observer)
        return torch.stack(seen)

    (whole,), parts = on_every_rank("tp1", cached), on_every_rank("tp2", cached)
    torch.testing.assert_close(torch.cat(parts, -2), whole, atol=1e-3 * whole.abs().max().item(), rtol=0)


@pytest.mark.parametrize("name", ["tp4", "dep2"])
def test_ranks_with_random_weights_agree(saved, name):
    config = read_model_config(str(saved("gpt-oss-mxfp4")))

    def work(ranks):
        decoder = Decoder(config, RandomWeights(DTYPE, DEVICE, config.quantization, ranks))
        return logits_of(decoder, TOKENS[:8].to(DEVICE), torch.arange(8, device=DEVICE))

    first, *others = on_every_rank(name, work)
    assert first.isfinite().all()
    for logits in others:
        torch.testing.assert_close(logits, first)
