"""The real model answers over HTTP, and the call counts show which library served it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.process import environment, serving

pytestmark = pytest.mark.real_model

FACTS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the largest planet in the solar system?": "jupiter",
}

# Small enough that all of the GPU cases can share one card.
SMALL = """
max_batch_size: 8
max_num_tokens: 256
max_seq_len: 512
kv_cache_config: {max_tokens: 4096}
cuda_graph_config: {batch_sizes: [2, 8], enable_padding: true}
"""

GPU_CASES = [
    pytest.param("cuda", kv_dtype, chain, marks=pytest.mark.gpu)
    for kv_dtype in ("bf16", "fp8", "nvfp4")
    for chain in ("default", "native", "flashinfer", "sdpa")
]


def ask(server, question, stream):
    messages = [{"role": "user", "content": question}]
    reply = server.client.chat.completions.create(
        model=server.model, messages=messages, temperature=0, max_tokens=20, stream=stream
    )
    if stream:
        return "".join(chunk.choices[0].delta.content for chunk in reply)
    return reply.choices[0].message.content


@pytest.mark.parametrize(("device", "kv_dtype", "chain"), [("cpu", "fp32", "sdpa"), *GPU_CASES])
def test_the_real_model_answers(tmp_path, real_model, device, kv_dtype, chain):
    (tmp_path / "small.yaml").write_text(SMALL)
    flags = ["--config", "small.yaml", "--device", device, "--kv_cache_dtype", kv_dtype]
    flags += ["--dtype", "float32"] if device == "cpu" else []
    env = environment(TLLM_FMHA_LIBS="" if chain == "default" else chain)
    asked = [(question, stream) for question in FACTS for stream in (False, True)]

    with serving(tmp_path, real_model, *flags, env=env) as server, ThreadPoolExecutor(len(asked)) as pool:
        before = server.routes()
        answers = list(pool.map(lambda each: ask(server, *each), asked))
        routes = server.routes()

    print(f"\n{device} {kv_dtype} {chain}:", [(r["phase"], r["library"], r["calls"]) for r in routes])
    print(*(f"  {answer!r}" for answer in answers), sep="\n")
    for (question, _), answer in zip(asked, answers, strict=True):
        assert FACTS[question] in answer.lower()
    assert {route["phase"] for route in routes} == {"prefill", "decode"}
    assert all(route["calls"] == 0 for route in before)
    for route in routes:
        assert route["calls"] > 0 and route["kv_dtype"] == kv_dtype
        assert chain == "default" or route["library"].startswith(chain)
