import pytest
import torch
import torch.nn.functional as F

from fmha_serve.core.errors import ConfigError
from fmha_serve.models.eagle3 import EagleModel
from tests.engine.drafting import DRAFT_LEN, watch_drafts
from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.engine.eagle_reference import Reference
from tests.models.tiny_models import assert_greedy, save_tiny_model

DEFAULT_TAPS = (2, 4, 5)
SOME_IDS = torch.arange(256)[torch.arange(256) % 3 != 1]
IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("target")


@pytest.fixture(scope="module")
def target(folder):
    model = save_tiny_model("llama", folder, {"num_hidden_layers": 8, "head_dim": 16})
    for number, layer in enumerate(model.model.layers):  # so that neighbouring taps are unalike
        layer.mlp.down_proj.weight.data *= 2**number
    model.save_pretrained(folder)
    return model


def start_with(folder, drafter, cache=None, **keys):
    config = {"decoding_type": "Eagle3", "max_draft_len": DRAFT_LEN, "speculative_model": drafter}
    return start_engine(folder, cache, speculative_config=config | keys, max_num_tokens=64)


@pytest.mark.parametrize(
    ("taps", "options", "keys"),
    [
        (DEFAULT_TAPS, {}, {}),
        (DEFAULT_TAPS, {"head_ids": SOME_IDS, "own_embedding": True, "norm_before_residual": True}, {}),
        (DEFAULT_TAPS, {"prefix": "layers.0", "fc_norm": True, "norm_output": True}, {}),
        ((1, 3, 7), {"norm_before_fc": True}, {"eagle_config": {IDS: [6, 0, 2]}}),
        ((3, 8), {}, {IDS: [3, 8]}),
    ],
)
def test_drafts_and_their_logits_are_those_of_the_plain_statement(
    folder, target, tmp_path, monkeypatch, taps, options, keys
):
    eagle = Reference(target, taps, **options)
    engine = start_with(folder, eagle.save(tmp_path, **keys))
    seen, all_logits, logits_of = watch_drafts(engine), [], EagleModel.logits
    monkeypatch.setattr(
        EagleModel, "logits", lambda *args: all_logits.append(logits_of(*args)) or all_logits[-1]
    )
    [prompt] = random_prompts(77)
    assert_greedy(target, prompt, generate(engine, [prompt], greedy(6))[0].tokens)
    assert len(seen) >= 2
    for (history, draft), logits in zip(seen, torch.cat(all_logits).split(DRAFT_LEN), strict=True):
        expected_draft, expected_logits = eagle.draft(history, DRAFT_LEN)
        assert draft == expected_draft
        kept = logits[logits.isfinite()].view(DRAFT_LEN, -1)
        torch.testing.assert_close(kept, expected_logits, atol=2e-4, rtol=0)


def test_layers_named_in_any_order_are_read_in_rising_order(folder, target, tmp_path):
    eagle = Reference(target, DEFAULT_TAPS)
    engine = start_with(folder, eagle.save(tmp_path), eagle3_layers_to_capture=[4, 1, 3])
    seen = watch_drafts(engine)
    generate(engine, random_prompts(9), greedy(4))
    assert seen and all(draft == eagle.draft(history, DRAFT_LEN)[0] for history, draft in seen)


def test_ids_in_place_of_offsets_are_refused(folder, target, tmp_path):
    eagle = Reference(target, DEFAULT_TAPS, head_ids=SOME_IDS + torch.arange(len(SOME_IDS)))
    with pytest.raises(ConfigError, match="It must hold offsets"):
        start_with(folder, eagle.save(tmp_path))


def train(eagle, sequences):
    """On the target's own text, with each later draft step fed the drafter's output for the slot before."""
    tapped = eagle.tapped(sequences[:, :-2])
    optimiser = torch.optim.Adam([each.requires_grad_() for each in eagle.weights.values()], 0.01)
    for _ in range(60):
        features, loss = eagle.features(tapped), 0
        for _ in range(DRAFT_LEN):
            out, logits = eagle.layer(features, sequences[:, 1:-1])
            loss = loss + F.cross_entropy(logits.mT, sequences[:, 2:])
            features = torch.cat([features[:, :1], out[:, :-1]], 1)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def test_a_trained_drafter_is_accepted_and_a_wrong_tap_shows(folder, target, tmp_path):
    prompts, length = random_prompts(*[4] * 8), 33
    plain = [each.tokens for each in generate(start_engine(folder), prompts, greedy(length))]
    eagle = Reference(target, DEFAULT_TAPS)
    train(eagle, torch.cat([torch.tensor(prompts), torch.tensor(plain)], 1))
    drafter = eagle.save(tmp_path)

    def acceptance_length(engine):
        assert [each.tokens for each in generate(engine, prompts, greedy(length))] == plain
        return engine.stats.acceptance_length

    right = acceptance_length(start_with(folder, drafter))
    wrong = acceptance_length(start_with(folder, drafter, eagle3_layers_to_capture=[0, 2, 3]))
    quantized = acceptance_length(start_with(folder, drafter, {"layer_dtypes": {"8": "nvfp4"}}))
    assert right > 3 and quantized > 3
    assert wrong < right - 1
