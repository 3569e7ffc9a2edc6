"""The families' ops, and their targets through the engine. Without a GPU, the kernels are interpreted."""

import logging
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import GridExecutor

from fmha_serve.backends import msa
from fmha_serve.backends.family_kernels import FamilyKernels, NativeLoadError
from fmha_serve.core.batch import NO_SLOT
from fmha_serve.core.case import Dtype, Phase, ScaleOrder
from fmha_serve.core.device import detect_device
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.kvcache.write import Destination, index_pages
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.families.deepseek import DeepSeekV3
from fmha_serve.models.families.gpt_oss import GptOss
from fmha_serve.models.families.kimi import Kimi
from fmha_serve.models.families.minimax_m3 import MiniMaxM3
from fmha_serve.models.fused import deepseek, gpt_oss, kimi_k3, minimax_m3
from fmha_serve.models.head_transform import HeadTransform
from fmha_serve.models.kernels import residual_mix
from fmha_serve.models.kernels.rotate_kernel import rotate_and_write
from tests.backends.sparse_layer import SparseLayer
from tests.backends.test_sparse import KERNELS, SMALL
from tests.config.checkpoints import write_checkpoint
from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.engine.oracle import HAS_GPU, PLATFORM, assert_matches, logits_by
from tests.models import deepseek_models
from tests.models import test_sharded_logits as sharded
from tests.models.expert_models import save_gpt_oss, save_m3
from tests.models.kimi_reference import K3
from tests.models.published import save
from tests.models.test_kimi import K3_TEXT
from tests.models.test_triton_ops import DEVICE, assert_close, randn

SMALL_ENGINE = {"max_num_tokens": 4, "max_batch_size": 2, "max_seq_len": 16} | PLATFORM


@pytest.fixture
def any_fits(monkeypatch):
    """So that tiny models get their targets, on whatever device there is."""
    monkeypatch.setattr(FamilyKernels, "missing_on", lambda self, device: ())
    for family in (GptOss, DeepSeekV3, MiniMaxM3):
        monkeypatch.setattr(family, "misfits", lambda self, facts: ())
    if not HAS_GPU:
        KERNELS.prepare(monkeypatch)


def save_k3(folder):
    keys = K3_TEXT | {"num_hidden_layers": 3}
    reference = K3(keys)
    save(folder, keys, reference.tensors)
    return reference


def save_deepseek(folder):
    model = deepseek_models.build(deepseek_models.V3)
    deepseek_models.publish(model, deepseek_models.V3, folder)
    return logits_by(model)


TINY_MODELS = {
    "fmha_gpt_oss::norm_and_add_bias": lambda folder: logits_by(save_gpt_oss(folder)),
    "fmha_deepseek::norm_query_latents": save_deepseek,
    "fmha_minimax_m3::write_with_index": lambda folder: logits_by(save_m3(folder)),
    "fmha_kimi_k3::mix_residuals": save_k3,
}


def start_tiny(folder, **keys):
    return start_engine(folder, {"tokens_per_block": 128, "enable_block_reuse": False}, **SMALL_ENGINE | keys)


@pytest.mark.parametrize("op", TINY_MODELS)
def test_a_target_matches_the_reference_and_logs_that_its_op_ran(op, any_fits, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fmha_serve")
    reference, prompts = TINY_MODELS[op](tmp_path), random_prompts(6)
    engine = start_tiny(tmp_path, modeling_v2="require")
    results = generate(engine, prompts, greedy(8 if HAS_GPU else 2, logprobs=20))
    assert_matches(reference, prompts, results)
    [ran] = [line for line in caplog.messages if line.startswith("The fused path ran")]
    assert op in ran and op in engine.routes()["modeling_v2"]["ops"]
    # On a CPU, M3's sparse layers are routed to sdpa.
    assert ("did not run" in caplog.text) == ("minimax" in op and not HAS_GPU)


@pytest.mark.parametrize(
    ("model", "layout"),
    [("gpt-oss", "tp2"), ("gpt-oss", "dep2"), ("v3", "tp2_ep2"), ("m3-nvfp4", "tp2"), ("k3", "tp2_pp2")],
)
def test_a_target_on_several_ranks_gives_the_general_paths_logits_on_one(
    model, layout, tmp_path, monkeypatch
):
    if not HAS_GPU:
        KERNELS.prepare(monkeypatch)
        lock, launch = threading.Lock(), GridExecutor.__call__

        def launch_alone(*args, **kwargs):
            with lock:  # the ranks are threads, and the interpreter has one state
                return launch(*args, **kwargs)

        monkeypatch.setattr(GridExecutor, "__call__", launch_alone)
    sharded.SAVERS[model](tmp_path)

    def load(ranks):
        config, weights = sharded.opened(tmp_path, ranks)
        config = config.model_copy(update={"is_target": ranks.mapping.world_size > 1})
        return partial(sharded.logits_of, Decoder(config, weights))

    sharded.assert_as_on_one_rank(layout, load, length=3)


def test_off_takes_the_general_path_and_says_so(any_fits, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fmha_serve")
    reference, prompts = save_k3(tmp_path), random_prompts(6)
    results = generate(start_tiny(tmp_path, modeling_v2="off"), prompts, greedy(8, logprobs=20))
    assert_matches(reference, prompts, results)
    assert {"modeling_v2 is off: the general path", "No family's fused path ran"} <= set(caplog.messages)


def does_not_import(monkeypatch):
    monkeypatch.setitem(sys.modules, kimi_k3.__name__, None)


def lacks_an_op(monkeypatch):
    kernels = replace(kimi_k3.KERNELS, ops=("mix_residuals", "absent"))
    monkeypatch.setattr(Kimi, "target", replace(Kimi.target, kernels=(kernels,)))


@triton.jit
def faulty_kernel(values):
    tl.load(values + tl.arange(0, 3))  # not a power of two


def does_not_compile(monkeypatch):
    monkeypatch.setattr(residual_mix, "mix_and_norm", lambda values, *_: faulty_kernel[(1,)](values))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (does_not_import, "fused.kimi_k3 does not import"),
        (lacks_an_op, "does not define absent"),
        (does_not_compile, "mix_residuals does not compile"),
    ],
)
def test_broken_kernels_stop_the_start_even_under_auto(any_fits, tmp_path, monkeypatch, damage, message):
    folder = write_checkpoint(tmp_path, K3_TEXT)
    damage(monkeypatch)
    with pytest.raises(NativeLoadError, match=f"fmha_kimi_k3 are broken.*{message}"):
        start_tiny(folder, load_format="dummy")


def test_broken_sparse_kernels_are_not_blamed_on_the_route(monkeypatch):
    monkeypatch.setitem(sys.modules, msa.KERNELS.module, None)
    with pytest.raises(NativeLoadError, match="fmha_minimax_m3 are broken"):
        SparseLayer(KERNELS, SMALL, Dtype.BF16, 1024)


def test_serving_llama_loads_no_familys_kernels(tmp_path):
    program = f"""if True:
        import sys, torch
        from tests.engine.driving import generate, greedy, start_engine
        engine = start_engine({write_checkpoint(tmp_path)!r}, load_format="dummy", **{SMALL_ENGINE!r})
        assert len(generate(engine, [[1, 2, 3]], greedy(2, ignore_eos=True))[0].tokens) == 2
        print(*sys.modules, *torch._C._dispatch_get_all_op_names())
    """
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "fmha_serve.models.decoder" in loaded
    ours = " ".join(name for name in loaded if name.startswith("fmha_"))
    parts = "fused row_norm indexed_write residual msa.ops msa.kernels delta_attention recurrent. ::"
    assert [part for part in parts.split() if part in ours] == []


@pytest.mark.parametrize("width", [96, 2880])
def test_gpt_osss_op_norms_the_stream_and_then_adds_to_it(width):
    residual, (gain, bias) = randn(3, width, dtype=torch.float16), randn(2, width, dtype=torch.float16)
    changed = residual.clone()
    normed = gpt_oss.norm_and_add_bias(changed, gain, 0.1, bias)
    assert_close(normed, torch.rms_norm(residual.float(), [width], gain.float(), 0.1))
    assert torch.equal(changed, residual + bias)


def sparse_write(kv_dtype, index_dtype, scale_order, is_transformed):
    """The arguments of M3's op for 10 query heads and 2 KV heads, and the pages that it writes."""
    layout = PoolLayout(2, 128, 16, kv_dtype, scale_order, index_dim=128, index_dtype=index_dtype)
    pages = allocate_pools({0: layout}, 4, detect_device(), {0: (0.5, 0.25)})[0]
    projected, angles = randn(3, 17 * 128, dtype=torch.float16), randn(3, 32)
    return pages, (
        projected,
        torch.polar(torch.ones_like(angles), angles),
        [randn(12, 128), randn(3, 128)],
        0.1,
        list(randn(2, 12, 128) / 8) if is_transformed else [],
        *pages.keys.as_pointers,
        *pages.values.as_pointers,
        pages.index_keys.as_pointers[0],
        torch.tensor([37, NO_SLOT, 16], device=DEVICE),
        [pages.keys.scale, pages.values.scale, pages.index_keys.scale],
        kv_dtype,
        index_dtype,
        scale_order,
    )


@pytest.mark.parametrize(
    "formats",
    [
        (Dtype.FP16, Dtype.FP16, ScaleOrder.LINEAR, False),
        (Dtype.NVFP4, Dtype.FP8, ScaleOrder.INTERLEAVED, True),
    ],
)
def test_m3s_one_launch_caches_the_bytes_of_the_general_paths_two(formats):
    _, fused = sparse_write(*formats)
    minimax_m3.write_with_index(*fused)

    pages, general = sparse_write(*formats)
    (projected, turns, (norms, index_norms), eps, transform), slots = general[:5], general[10]
    index_heads, heads = projected.unflatten(1, (-1, 128)).split([3, 14], 1)
    transform = HeadTransform(*transform) if transform else None
    rotate_and_write(heads, turns, norms, eps, transform, Destination(pages, slots))
    rotate_and_write(index_heads, turns, index_norms, eps, None, Destination(index_pages(pages), slots))
    # The last bit may differ: of the two products in a sum, the compiler fuses either one with the addition.
    torch.testing.assert_close(fused[0], projected, rtol=2**-10, atol=1e-5)
    for ours, theirs in zip(fused[5:10], general[5:10], strict=True):
        assert ours is None or (ours.any() and torch.equal(ours, theirs))


def test_every_declared_op_passes_opcheck(monkeypatch):
    from fmha_serve.backends.msa import ops

    KERNELS.prepare(monkeypatch)
    calls = {}

    def noting(op):
        def call(*args, **kwargs):
            calls[op] = args, kwargs
            op(*args, **kwargs)

        return call

    for name in msa.KERNELS.ops:
        monkeypatch.setattr(ops, name, noting(getattr(ops, name)))
    layer = SparseLayer(KERNELS, replace(SMALL, num_heads=2, num_kv_heads=1), Dtype.BF16, 1024)
    layer.step({Phase.PREFILL: [(layer.cached(400), 1)]})

    (rows, addend), snapshots = randn(2, 2, 96, dtype=torch.float16), randn(2, 2, 96, dtype=torch.float16) / 2
    gain = randn(96, dtype=torch.float16)
    simple = [
        (gpt_oss.norm_and_add_bias, (rows, gain, 0.1, gain + 1)),
        (deepseek.norm_query_latents, (rows[:, :64], gain[:64], 0.1)),
        (kimi_k3.mix_residuals, (snapshots, rows, None, gain.float(), 0.1, gain, 0.1, True)),
        (kimi_k3.mix_residuals, (snapshots, rows, addend, gain.float(), 0.1, gain, 0.1, False)),
        (minimax_m3.write_with_index, sparse_write(Dtype.FP8, Dtype.FP8, ScaleOrder.LINEAR, False)[1]),
    ]
    checked = [*((op, args, {}) for op, args in simple), *((op, *call) for op, call in calls.items())]
    for op, args, kwargs in checked:
        torch.library.opcheck(op, args, kwargs)
    declared = {op for family in (GptOss, DeepSeekV3, MiniMaxM3, Kimi) for op in family.target.ops}
    assert {op.name() for op, *_ in checked} == declared
