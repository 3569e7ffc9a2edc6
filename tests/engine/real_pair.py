"""`python -m tests.engine.real_pair [DTYPE]` compares each drafter with plain decoding on real models.

It prints acceptance lengths and speed-ups, and in FP32, the default, fails if any output differs.
"""

import sys
import time

from fmha_serve import LLM, SamplingParams

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
DRAFTERS = [
    {"decoding_type": "Draft_Target", "max_draft_len": 3, "speculative_model": DRAFT},
    {"decoding_type": "NGram", "max_draft_len": 7, "max_matching_ngram_size": 3},
]
COPY = (
    "Repeat this text exactly, word for word.\n\n"
    "The harbour opens at six. Boats that arrive before then wait at the outer buoy, and their masters "
    "report by radio to the office on the north quay. Fees are paid by length, and fuel is sold only on "
    "weekdays. Visitors may moor for three nights, after which they need a permit from the council. "
)
MIXED = ["Explain why the sky is blue.", "Write a Python function that reverses a string.", COPY]
GREEDY = SamplingParams(max_tokens=48, temperature=0)
WORKLOADS = {
    "mixed, greedy": (MIXED, GREEDY),
    "mixed, sampled": (MIXED, SamplingParams(max_tokens=48, temperature=0.8, top_p=0.95, seed=1)),
    "copy, greedy": ([COPY], GREEDY),
}


def run_workloads(dtype, drafter):
    """For each: its tokens, its time and its acceptance length. The last one's prompt is cached by then."""
    limits = {"max_batch_size": 4, "max_seq_len": 1024, "kv_cache_config": {"max_tokens": 2048}}
    llm = LLM(TARGET, dtype=dtype, speculative_config=drafter, **limits)
    for asks, params in WORKLOADS.values():
        before, started = llm.engine.stats, time.perf_counter()
        results = llm.chat([[{"role": "user", "content": ask}] for ask in asks], params)
        took, after = time.perf_counter() - started, llm.engine.stats
        accepted = after.num_accepted_tokens - before.num_accepted_tokens
        length = 1 + accepted / max(after.num_verify_steps - before.num_verify_steps, 1)
        yield [result.outputs[0].token_ids for result in results], took, length


def main(dtype="float32"):
    plain = list(run_workloads(dtype, None))
    for drafter in DRAFTERS:
        for name, (expected, plain_took, _), (tokens, took, length) in zip(
            WORKLOADS, plain, run_workloads(dtype, drafter), strict=True
        ):
            print(
                f"{drafter['decoding_type']}, {name}: acceptance length {length:.2f}, "
                f"{plain_took / took:.1f}x as fast, {'the same' if tokens == expected else 'OTHER'} tokens"
            )
            assert tokens == expected or dtype != "float32"


if __name__ == "__main__":
    main(*sys.argv[1:])
