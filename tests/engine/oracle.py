"""The whole engine against a reference model: in FP32 on the CPU, or in BF16 on a GPU if there is one."""

import pytest
import torch

from tests.engine.driving import admit_until_full, generate, greedy, random_prompts, start_engine

HAS_GPU = torch.cuda.is_available()
PLATFORM = {"device": "cuda", "dtype": "bfloat16"} if HAS_GPU else {}
NGRAM = {"decoding_type": "NGram", "max_draft_len": 3, "max_matching_ngram_size": 1}

NEW_TOKENS = 40
EXACT_ERROR = 2e-4
# Where values are rounded, a near tie between experts or blocks can go either way, and that token is then far
# off. So this bounds three tokens of four.
BF16_ERROR = 0.06


def logits_by(model):
    """The reference for a transformers model: from token ids to the logits after each."""
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0])


def logprob_errors(reference, prompt, result):
    """For each output token, the mean error of its likeliest alternatives' log-probabilities."""
    expected = reference([*prompt, *result.tokens[:-1]])[len(prompt) - 1 :].float().log_softmax(-1)
    tops = torch.tensor([each.top for each in result.logprobs])
    return (tops[..., 1] - expected.gather(1, tops[..., 0].long())).abs().mean(1)


def assert_matches(reference, prompts, results, rounded_error=None):
    """`rounded_error` is for a deployment that rounds more than its dtype does: activations, or its cache."""
    for prompt, result in zip(prompts, results, strict=True):
        errors = logprob_errors(reference, prompt, result)
        if rounded_error or HAS_GPU:
            assert errors.quantile(0.75) < (rounded_error or BF16_ERROR)
        else:
            assert errors.max() < EXACT_ERROR


def assert_serves_like(
    reference, folder, *, pages=4, page_size=16, cache=None, rounded_error=None, temperature=0, **keys
):
    """Through chunked prefill, preemption, prefix reuse and speculation, with prompts of up to `pages` pages.

    `keys` are settings. Speculation is by n-grams unless they say otherwise. Gives the engine.
    A greedy output may repeat one token, and with it one near tie. A `temperature` keeps its errors apart.
    """
    # Both outgrow their pages at about the same time, and the cache has a page for only one of them then.
    prompts = random_prompts(2 * page_size - 10, pages * page_size - 10)
    room = max(pages + 3, -(-(len(prompts[1]) + NEW_TOKENS + 12) // page_size)) * page_size
    cache = {"tokens_per_block": page_size, "max_tokens": room} | (cache or {})
    chunk = max(24, len(prompts[1]) // 3 + 1)
    keys = PLATFORM | {"speculative_config": NGRAM, "max_num_tokens": chunk, "max_batch_size": 2} | keys
    with pytest.MonkeyPatch.context() as patch:
        admit_until_full(patch)
        engine = start_engine(folder, cache, **keys)
        results = generate(engine, prompts, greedy(NEW_TOKENS, logprobs=20, temperature=temperature, seed=0))
    assert_matches(reference, prompts, results, rounded_error)
    assert engine.stats.num_preemptions

    continued = prompts[1] + results[1].tokens  # on pages that decode and verify steps wrote
    [result] = generate(engine, [continued], greedy(8, logprobs=20, temperature=temperature, seed=0))
    assert_matches(reference, [continued], [result], rounded_error)
    assert result.last.num_cached_tokens or cache.get("enable_block_reuse") is False
    assert engine.stats.num_verify_steps or not keys["speculative_config"]
    return engine
