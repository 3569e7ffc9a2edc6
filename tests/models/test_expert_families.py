"""Qwen3-MoE, gpt-oss and MiniMax-M3 against transformers, through the engine. On a GPU, if there is one."""

import copy

import pytest
import torch

from tests.engine.drafting import DRAFT_LEN, watch_drafts
from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.engine.eagle_reference import Reference
from tests.engine.oracle import (
    BF16_ERROR,
    HAS_GPU,
    PLATFORM,
    assert_matches,
    assert_serves_like,
    logits_by,
    logprob_errors,
)
from tests.models.expert_models import save_gpt_oss, save_m3, save_qwen3_moe

# It keeps two blocks, and ends up choosing among three or four. Greedy, it would repeat one token.
M3_RUN = {"pages": 3, "page_size": 128, "temperature": 1}
MSA = {"algorithm": "minimax_m3", "implementation": "msa"}
FP8_ERROR = 0.12
HYBRID_CACHE_ERROR = 0.2


@pytest.fixture(scope="module")
def m3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m3")
    return save_m3(folder), folder


def drafting_for_itself(folder):
    return {"decoding_type": "Draft_Target", "max_draft_len": 2, "speculative_model": str(folder)}


def eagle3(target, folder, **keys):
    """As MiniMax-M3's published drafter is made."""
    eagle = Reference(target, taps=(0, 1, 2), prefix="layers.0", fc_norm=True, norm_output=True)
    saved = eagle.save(folder, draft_vocab_size=256, max_position_embeddings=1024)
    config = {"decoding_type": "Eagle3", "max_draft_len": DRAFT_LEN, "eagle3_layers_to_capture": [-1, 0, 1]}
    return eagle, config | {"speculative_model": saved} | keys


@pytest.mark.parametrize("format", [None, "fp8", "mxfp4", "nvfp4"])
def test_qwen3_moe(tmp_path, format):
    reference = logits_by(save_qwen3_moe(tmp_path, format))
    assert_serves_like(reference, tmp_path, rounded_error=FP8_ERROR if format == "fp8" else None)


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_gpt_oss(tmp_path, format):
    reference = logits_by(save_gpt_oss(tmp_path, format))
    drafting = {"speculative_config": drafting_for_itself(tmp_path)} if format else {}
    # Its windowed layer gives pages back, so a smaller cache is needed to fill.
    engine = assert_serves_like(reference, tmp_path, pages=6, cache={"max_tokens": 128}, **drafting)
    assert engine.stats.num_accepted_tokens or not format


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_m3(tmp_path, format):
    reference = logits_by(save_m3(tmp_path, format))
    drafting = {"speculative_config": drafting_for_itself(tmp_path)} if format == "nvfp4" else {}
    engine = assert_serves_like(reference, tmp_path, **M3_RUN, **drafting)
    assert engine.stats.num_accepted_tokens or not drafting


@pytest.mark.parametrize("shares_cache", [True, False])
def test_m3_with_eagle3(m3, tmp_path, shares_cache):
    model, folder = m3
    eagle, speculation = eagle3(model, tmp_path, eagle3_one_model=shares_cache)
    engine = assert_serves_like(logits_by(model), folder, **M3_RUN, speculative_config=speculation)
    seen = watch_drafts(engine)
    generate(engine, random_prompts(300), greedy(7))
    agree = [list(draft) == eagle.draft(history, DRAFT_LEN)[0][: len(draft)] for history, draft in seen]
    assert len(agree) >= 3 and sum(agree) >= len(agree) * (0.5 if HAS_GPU else 1)


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_m3_with_the_hybrid_cache(tmp_path, format):
    model = save_m3(tmp_path / "m3", format)
    engine = assert_serves_like(
        logits_by(model),
        tmp_path / "m3",
        **M3_RUN,
        cache={"dtype": "nvfp4"},
        rounded_error=HYBRID_CACHE_ERROR,
        sparse_attention_config=MSA | {"indexer_kv_dtype": "fp8"},
        speculative_config=eagle3(model, tmp_path / "draft")[1],
    )
    kv_dtypes = {(*row["layers"],): row["kv_dtype"] for row in engine.routes()["routes"]}
    assert kv_dtypes == {(0,): "fp8", (1, 2): "nvfp4", (3,): "fp8"}


def test_gpt_oss_with_a_quantized_cache(tmp_path):
    reference = logits_by(save_gpt_oss(tmp_path, "mxfp4"))
    assert_serves_like(reference, tmp_path, cache={"dtype": "fp8"}, rounded_error=FP8_ERROR)


def test_the_settings_overrule_m3s_selection_and_these_bounds_notice(m3):
    model, folder = m3
    wider = copy.deepcopy(model)
    for layer in wider.model.layers[1:]:
        layer.self_attn.indexer.topk_blocks = 4
    keys = PLATFORM | {"sparse_attention_config": MSA | {"sparse_topk_blocks": 4}, "max_num_tokens": 640}
    prompts = random_prompts(600)
    results = generate(
        start_engine(folder, {"tokens_per_block": 128}, **keys), prompts, greedy(8, logprobs=20)
    )
    assert_matches(logits_by(wider), prompts, results)
    assert torch.quantile(logprob_errors(logits_by(model), *prompts, *results), 0.75) > 2 * BF16_ERROR
