"""DeepSeek against transformers, through the engine. On a GPU, if there is one."""

import pytest
import torch

from fmha_serve.backends.latent import expanding
from fmha_serve.core.batch import NO_SLOT
from fmha_serve.core.case import Dtype
from fmha_serve.core.device import detect_device
from fmha_serve.core.errors import ConfigError
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.kvcache.write import Destination
from fmha_serve.models import latent_attention
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.products.linear import Norm
from tests.engine.drafting import DRAFT_LEN, watch_drafts
from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.engine.oracle import EXACT_ERROR, HAS_GPU, PLATFORM, assert_serves_like, logits_by
from tests.models.deepseek_models import PUBLISHED_WIDTHS, V2, V2_LITE, V3, Mtp, build, publish
from tests.models.published import save

MTP = {"decoding_type": "MTP", "max_draft_len": DRAFT_LEN}
FP8_ACTIVATIONS_ERROR, FP8_CACHE_ERROR = 0.1, 0.05
# About three times what BF16 costs these models. A routing that is only partly wrong costs 0.08.
BF16_ERROR = 0.02 if HAS_GPU else None
FLAT_BF16_ERROR = 0.005 if HAS_GPU else None  # where the head has been shrunk


@pytest.mark.parametrize("keys", [V2_LITE, V2, V3], ids=["V2-Lite", "V2", "V3"])
def test_logits(tmp_path, monkeypatch, keys):
    if keys is V2:  # prefixes are then expanded in several chunks
        monkeypatch.setattr(expanding, "EXPANDED_BYTES", 0)
    model = build(keys)
    assert_serves_like(logits_by(model), publish(model, keys, tmp_path), rounded_error=BF16_ERROR)


def test_logits_at_the_published_widths(tmp_path):
    model = build(keys := V3 | PUBLISHED_WIDTHS)
    assert_serves_like(logits_by(model), publish(model, keys, tmp_path), device="cpu", dtype="float32")


def test_block_fp8_weights_with_mtp(tmp_path):
    model = build(V3)
    for layer in model.model.layers:  # so that each block's scale matters, the partial one's too
        layer.self_attn.kv_a_proj_with_mqa.weight.data[256:] /= 2
        layer.self_attn.kv_b_proj.weight.data[128:256, :128] /= 4
    publish(model, V3, tmp_path, fp8=True, more=Mtp(model, V3).tensors())
    assert_serves_like(
        logits_by(model), tmp_path, rounded_error=FP8_ACTIVATIONS_ERROR, speculative_config=MTP
    )


def test_an_fp8_cache_keeps_latents_whose_gains_are_far_outside_its_range(tmp_path):
    model = build(V3)
    for layer, gain in zip(model.model.layers, (2.0**-12, 2.0**10), strict=True):
        layer.self_attn.kv_a_layernorm.weight.data *= gain
        layer.self_attn.kv_b_proj.weight.data /= gain
    publish(model, V3, tmp_path)
    assert_serves_like(logits_by(model), tmp_path, cache={"dtype": "fp8"}, rounded_error=FP8_CACHE_ERROR)


def test_mtp_drafts_as_its_plain_statement_does_and_changes_no_output(tmp_path):
    model = build(V3)
    # Few tokens are likely, and both models go mostly by the latest, so that drafts are often right.
    model.lm_head.weight.data[4:] /= 16
    model.model.embed_tokens.weight.data *= 16
    mtp = Mtp(model, V3)
    mtp.eh_proj.diagonal().fill_(2)
    publish(model, V3, tmp_path, more=mtp.tensors())
    engine = assert_serves_like(
        logits_by(model), tmp_path, rounded_error=FLAT_BF16_ERROR, speculative_config=MTP
    )
    assert 0 < engine.stats.num_accepted_tokens < engine.stats.num_drafted_tokens

    drafter, all_logits = engine._runner._drafter._model, []
    logits_of, seen = drafter.logits, watch_drafts(engine)
    drafter.logits = lambda hidden: all_logits.append(logits_of(hidden)) or all_logits[-1]
    prompts = random_prompts(22, 54)[1:]  # as the engine has seen it, but for one token
    prompts[0][32] += 1  # just after a page, whose last MTP slot then differs
    [result] = generate(engine, prompts, greedy(12))
    logits = torch.cat(all_logits).float().cpu()
    errors = (logits - torch.cat([mtp.draft_logits(*each) for each in seen])).abs().amax(1)
    assert [token for _, draft in seen for token in draft] == logits.argmax(1).tolist()
    if HAS_GPU:  # in BF16, a near tie may go either way
        assert errors.quantile(0.75) < BF16_ERROR
    else:
        assert errors.max() < EXACT_ERROR
        assert result.tokens == generate(start_engine(tmp_path), prompts, greedy(12))[0].tokens


@pytest.mark.parametrize("keys", [V2_LITE, V3], ids=["by its config", "though its config declares one"])
def test_mtp_is_refused_where_the_checkpoint_has_no_such_layer(tmp_path, keys):
    save(tmp_path, keys, {"model.norm.weight": torch.ones(1)})  # the target's own faults would come later
    with pytest.raises(ConfigError, match=r"no MTP layer.*Choose another decoding_type"):
        start_engine(tmp_path, speculative_config=MTP, **PLATFORM)


@pytest.mark.parametrize(("name", "scale"), [("DeepSeek-R1", 0.135234), ("DeepSeek-V2-Lite-Chat", 0.114721)])
def test_the_published_models_are_served_with_yarns_softmax_scale(published_configs, name, scale):
    config = read_model_config(str(published_configs / "models" / name))
    assert not config.unserved()
    assert config.layers()[0].softmax_scale == pytest.approx(scale, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("DeepSeek-V2-Lite-Chat", "scoring_func", "sigmoid"),
        ("DeepSeek-V2-Lite-Chat", "topk_method", "noaux_tc"),
        ("DeepSeek-R1", "scoring_func", "softmax"),
        ("DeepSeek-R1", "topk_method", "greedy"),
    ],
)
def test_a_routing_of_the_other_generation_is_refused(published_configs, name, key, value):
    [feature] = read_model_config(str(published_configs / "models" / name), overrides={key: value}).unserved()
    assert f"{key} {value!r}" in feature


def test_the_sizes_of_grouped_query_attention_do_not_limit_latent_heads(published_configs):
    """48 heads are no multiple of the config's KV heads, and 7168 // 48 is odd."""
    folder = published_configs / "models" / "DeepSeek-R1"
    assert read_model_config(str(folder), overrides={"num_attention_heads": 48}).layers()[0].num_heads == 48


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "heads", "latent", "rotary", "is_turned"),
    [
        (torch.bfloat16, Dtype.BF16, 17, 512, 64, True),
        (torch.float16, Dtype.FP8, 6, 512, 64, False),
        (torch.float32, Dtype.FP32, 3, 96, 48, True),
    ],
)
def test_the_fused_write_is_the_plain_one(dtype, kv_dtype, heads, latent, rotary, is_turned):
    fused = pytest.importorskip("fmha_serve.models.kernels.latent_write").rotate_and_write
    device, layout = detect_device(), PoolLayout(1, latent + rotary, 16, kv_dtype, latent_dim=latent)
    torch.manual_seed(0)
    with torch.device(device.torch_name):
        projected = torch.randn(4, heads * (32 + rotary) + layout.head_dim).to(dtype)
        projected[3, -1] = torch.nan
        angles, norm = torch.randn(4, is_turned * rotary // 2), Norm(torch.rand(latent).to(dtype) + 1, 0.1)
        slots, turns = torch.tensor([47, NO_SLOT, 16, 30]), torch.polar(torch.tensor(1.2), angles)
    results = []
    for write in (fused, latent_attention.rotate_and_write):
        pages = allocate_pools({0: layout}, 3, device, {0: (0.01, 1.0)})[0]
        queries, rows = projected.clone().tensor_split([-layout.head_dim], 1)
        write(queries.unflatten(1, (heads, -1)), rows, turns, norm, Destination(pages, slots))
        results.append((queries, pages.keys.data.float()))
    step = 2 * torch.finfo(pages.keys.data.dtype).eps
    torch.testing.assert_close(*results, rtol=step, atol=1e-5 + step / 8)
