import pytest
import torch
from safetensors.torch import load_file, save_file

from fmha_serve.core.errors import ConfigError
from fmha_serve.kvcache.manager import KVCacheManager
from fmha_serve.models.checkpoint import tensor_files
from fmha_serve.models.checkpoint.weights import Checkpoint
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.families.registry import read_model_config
from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.models.tiny_models import assert_greedy, save_tiny_model

UP = "model.layers.1.mlp.up_proj.weight"
ATTENTION = "model.layers.1.self_attn"


def save_with(folder, changes):
    save_tiny_model("llama", folder)
    change_tensors(folder, changes)


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def test_a_sharded_checkpoint_loads(tmp_path):
    model = save_tiny_model("qwen2-window", tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    [prompt] = random_prompts(20)
    assert_greedy(model, prompt, generate(start_engine(tmp_path), [prompt], greedy(4))[0].tokens)


@pytest.mark.parametrize("stored", ["a copy", "another head", "the head alone"])
def test_a_tied_checkpoint_may_store_its_head(tmp_path, stored):
    model = save_tiny_model("qwen3-tied-window", tmp_path)
    if stored == "another head":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.roll(1, 0))
    dropped = {"model.embed_tokens.weight": None} if stored == "the head alone" else {}
    change_tensors(tmp_path, {"lm_head.weight": model.lm_head.weight.data} | dropped)
    weights = Checkpoint([tmp_path / "model.safetensors"], torch.float32, torch.device("cpu"))
    decoder, hidden = Decoder(read_model_config(str(tmp_path)), weights), torch.eye(64)
    assert torch.equal(decoder.embedding, model.model.embed_tokens.weight)
    assert torch.equal(decoder.logits(hidden), model.lm_head(hidden))
    decoder.embedding.zero_()  # a head that equals it takes no memory of its own
    assert decoder.logits(hidden).any() == (stored == "another head")


def test_tensors_arrive_whole_through_many_threads_and_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", 256)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tensors = {"a": torch.randn(301, 7), "b": torch.randn(3, 7).half(), "c": torch.arange(99).int()}
    save_file(tensors, tmp_path / "all.safetensors")
    progress = []
    weights = Checkpoint([tmp_path / "all.safetensors"], torch.bfloat16, device, progress.append)
    with torch.inference_mode():
        fused = weights.read_fused({"b": 3, "a": 301}, 7)
    assert torch.equal(fused.cpu(), torch.cat([tensors["b"], tensors["a"]]).bfloat16())
    assert weights.read("c", 99, dtype=torch.int64).tolist() == list(range(99))
    assert sum(progress) == sum(each.nbytes for each in tensors.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lack {UP}"),
        ({UP: torch.zeros(1, 64)}, rf"{UP} .* shape \[1, 64\].* calls for \[96, 64\]"),
        ({UP: torch.zeros(96, 64, dtype=torch.int8)}, f"{UP} .* stored as I8"),
        ({f"{ATTENTION}.kv_scale": torch.tensor(0.0)}, "kv_scale .* must be positive"),
        ({f"{ATTENTION}.k_scale": torch.tensor(1.0)}, f"lack {ATTENTION}.v_scale"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, changes, message):
    save_with(tmp_path, changes)
    with pytest.raises(ConfigError, match=message):
        start_engine(tmp_path)


def test_a_truncated_file_is_named(tmp_path):
    save_tiny_model("llama", tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"Cannot read .*model\.safetensors"):
        start_engine(tmp_path)


@pytest.mark.parametrize("names", [("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale")])
def test_the_checkpoints_kv_scales_reach_the_cache(tmp_path, monkeypatch, names):
    key_name, value_name = (f"{ATTENTION}.{name}" for name in names)
    save_with(tmp_path, {key_name: torch.tensor(0.25), value_name: torch.tensor([0.5])})
    given, allocate = [], KVCacheManager.allocate_pages

    def recording(self, pool_sizes, **options):
        given.append(options.get("scales"))
        allocate(self, pool_sizes, **options)

    monkeypatch.setattr(KVCacheManager, "allocate_pages", recording)
    start_engine(tmp_path, {"dtype": "fp8"})
    assert given[-1] == {1: (0.25, 0.5)}


def test_random_weights_need_no_file_and_stay_finite_in_a_deep_model(tmp_path):
    save_tiny_model("qwen3-yarn", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    deep = {"num_hidden_layers": 36, "layer_types": ["full_attention"] * 36}
    engine = start_engine(tmp_path, load_format="dummy", dtype="float16", model_kwargs=deep)
    [result] = generate(engine, random_prompts(20), greedy(3, logprobs=0))
    assert result.last.finish_reason == "length"
    # Neither flat nor saturated, so that sampling does real work in a benchmark.
    assert all(-5 < each.logprob < -1 for each in result.logprobs)
