import pytest
import torch
import transformers

from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.models.tiny_models import VARIANTS, assert_greedy, reference_logits, save_tiny_model


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches_transformers(variant, tmp_path):
    model = save_tiny_model(variant, tmp_path)
    prompts = random_prompts(150, 1, 33)
    results = generate(start_engine(tmp_path, max_num_tokens=56), prompts, greedy(12, logprobs=0))
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, result.tokens)
        expected = reference_logits(model, prompt, result.tokens).log_softmax(-1).amax(-1)
        actual = torch.tensor([each.logprob for each in result.logprobs])
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.real_model
def test_the_real_model_matches_transformers(real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    texts = ["The capital of France is", "def fibonacci(n):\n    # The n-th Fibonacci number, by a loop.\n"]
    prompts = [tokenizer.encode(text) for text in texts]
    results = generate(start_engine(real_model, max_num_tokens=16), prompts, greedy(12))
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, result.tokens)
    assert "Paris" in tokenizer.decode(results[0].tokens)
