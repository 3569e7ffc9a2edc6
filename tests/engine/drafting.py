"""Tiny drafters of each kind for a tiny target, and a way to see what they draft."""

import copy

import torch

from tests.engine.eagle_reference import Reference

DRAFT_LEN = 3
KINDS = ("NGram", "Draft_Target", "Eagle3", "Eagle3 with its own cache")


def save_blurred_copy(target, folder, vocab_size=None):
    """A draft model that agrees with the target about half of the time."""
    draft = copy.deepcopy(target)
    torch.manual_seed(1)
    for parameter in draft.parameters():
        parameter.data += 0.008 * torch.randn_like(parameter)
    if vocab_size:
        draft.resize_token_embeddings(vocab_size, mean_resizing=False)
    draft.save_pretrained(folder)
    return draft


def speculation(kind, target, folder, **keys):
    """The `speculative_config`, and a function from a history to the greedy draft that it should give."""
    config = {"decoding_type": kind.split()[0], "max_draft_len": DRAFT_LEN} | keys
    if kind == "NGram":
        return config, None
    if kind == "Draft_Target":
        draft = save_blurred_copy(target, folder)

        @torch.no_grad()
        def continuation(tokens):
            tokens = list(tokens)
            for _ in range(DRAFT_LEN):
                tokens.append(int(draft(torch.tensor([tokens])).logits[0, -1].argmax()))
            return tokens[-DRAFT_LEN:]

        return config | {"speculative_model": str(folder)}, continuation
    eagle = Reference(target, taps=(0, 1))
    config |= {"speculative_model": eagle.save(folder), "eagle3_layers_to_capture": [-1, 0]}
    return config | {"eagle3_one_model": kind == "Eagle3"}, lambda tokens: eagle.draft(tokens, DRAFT_LEN)[0]


def watch_drafts(engine):
    """A list that gains each history, and the draft that was proposed after it."""
    drafter, seen = engine._runner._drafter, []
    propose = drafter.propose

    def watched(requests):
        drafts = propose(requests)
        if drafts:
            seen.extend(zip([list(each.tokens) for each in requests], drafts.wait(), strict=True))
        return drafts

    drafter.propose = watched
    return seen
