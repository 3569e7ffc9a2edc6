"""Kernel folders, in real processes with the real compilers. `stand_in_node` says what replaces the GPU."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from fmha_serve.server.cli import main
from tests.server.process import COMMAND, DEADLINE_S, environment, serving, write_config

pytest.importorskip("triton")

STAND_IN = (sys.executable, "-m", "tests.engine.stand_in_node")
SHAPE = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "dtype": "bfloat16"}
SMALL = ("--max_batch_size", 4, "--max_num_tokens", 128)
SOURCE = """
#include <tvm/ffi/function.h>
int answer() { return 42; }
TVM_FFI_DLL_EXPORT_TYPED_FUNC(answer, answer);
"""
CUDA_HOME = os.environ.get("CUDA_HOME", "/usr/local/cuda")

needs_flashinfer = pytest.mark.skipif(
    not (find_spec("flashinfer") and shutil.which(f"{CUDA_HOME}/bin/nvcc")),
    reason="needs FlashInfer and nvcc",
)


def run(*words, env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(list(map(str, words)), env=env, timeout=DEADLINE_S, **pipes)


def output_of(process, status=0):
    assert process.returncode == status, process.stdout
    assert "Traceback" not in process.stdout
    return process.stdout


def caches_in(folder):
    return dict.fromkeys(("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"), str(folder))


def without_compilers(env, folder):
    """CUDA_HOME is given a value, since FlashInfer would otherwise look in /usr/local/cuda."""
    folder.mkdir(exist_ok=True)
    kept = {name: env[name] for name in env.keys() - {"CC", "CXX", "CUDA_PATH", "FLASHINFER_NVCC"}}
    return kept | {"PATH": str(folder), "CUDA_HOME": str(folder), "FLASHINFER_NO_DOWNLOAD": "1"}


def snapshot(folder):
    """Shows any write, which permissions alone do not stop when the tests run as root."""
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


@pytest.fixture
def make_read_only():
    folders = []

    def make(folder):
        folders.append(folder)
        subprocess.run(["chmod", "-R", "a-w", folder], check=True)
        return snapshot(folder)

    yield make
    for folder in folders:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


class Node:
    """Has a model's config.json, its own caches and its own libcuda, at paths that no other node has."""

    def __init__(self, folder):
        self.folder, self.model = folder, write_config(folder / "model", **SHAPE)
        stub = ["gcc", "-shared", "-xc", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
        subprocess.run(stub, cwd=folder, check=True)
        (folder / "answer.cu").write_text(SOURCE)
        self.env = environment(
            TRITON_INTERPRET="0",
            TRITON_LIBCUDA_PATH=str(folder),
            TLLM_FMHA_LIBS="sdpa",
            CUDA_HOME=CUDA_HOME,
            FLASHINFER_CUDA_ARCH_LIST="9.0a",
            FLASHINFER_EXTRA_LDFLAGS=f"-L{folder}",
            FLASHINFER_CUBINS_REPOSITORY=str(folder / "repository"),
            STAND_IN_SOURCE=str(folder / "answer.cu"),
            **caches_in(folder / "caches"),
        )
        shutil.copy(folder / "libcuda.so.1", folder / "libcuda.so")

    def lose_compilers(self):
        self.env = without_compilers(self.env, self.folder / "bin")

    def warm(self, *flags, **variables):
        return self._run("warm", *flags, **variables)

    def generate(self, *flags, **variables):
        return self._run("generate", "--load_format", "dummy", *flags, **variables)

    def _run(self, command, *flags, **variables):
        no_graphs = ("--set", "cuda_graph_config=null")
        return run(*STAND_IN, command, self.model, *SMALL, *no_graphs, *flags, env=self.env | variables)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    """A folder on which one `warm` was killed as it wrote, and which two more then filled at once."""
    node = Node(tmp_path_factory.mktemp("builder"))
    folder = node.folder / "kernels"
    killed = node.warm("--kernel_dir", folder, STAND_IN_BEFORE_READY="die_while_publishing")
    assert killed.returncode == -signal.SIGKILL, killed.stdout
    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(lambda _: output_of(node.warm("--kernel_dir", folder)), range(2)))
    assert "Building the Triton kernel _write_kv" in "".join(logs)
    return folder.rename(node.folder / "moved")


@pytest.fixture
def kernels(warmed, tmp_path):
    return shutil.copytree(warmed, tmp_path / "copy")


def assert_generated_without_building(process):
    log = output_of(process)
    assert "Generated 9" in log
    assert not any(words in log for words in ("Building the ", "Building Triton", "Fault:"))


def test_a_read_only_copy_serves_with_no_compiler_and_no_writable_home(node, kernels, make_read_only):
    before = make_read_only(kernels)
    node.lose_compilers()
    assert_generated_without_building(node.generate("--kernel_dir", kernels, **caches_in(os.devnull)))
    assert snapshot(kernels) == before


def test_a_missing_kernel_gives_a_command_that_warms_for_any_pool_scales_and_length(node, kernels):
    flags = ("--kernel_dir", kernels, "--kv_cache_dtype", "nvfp4")
    flags += ("--set", "model_kwargs.max_position_embeddings=32768")
    before = snapshot(kernels)
    error = output_of(node.generate(*flags, TLLM_FMHA_LIBS="native"), 2)
    assert "lacks the Triton kernel _write_kv." in error
    assert snapshot(kernels) == before

    chain, program, *words = shlex.split(error.partition("compilers, run\n")[2].splitlines()[0])
    assert (chain, program) == ("TLLM_FMHA_LIBS=native", "fmha-serve")
    node.env["TLLM_FMHA_LIBS"] = "native"
    assert "Building the Triton kernel attend_on_hopper" in output_of(run(*STAND_IN, *words, env=node.env))
    node.lose_compilers()
    flags += ("--set", "kv_cache_config.max_tokens=40000")
    assert_generated_without_building(node.generate(*flags, STAND_IN_PROMPTS="1 700 20000"))


def test_a_folder_warmed_without_the_tokenizer_holds_the_grammars_kernel(warmed):
    assert len(list(warmed.glob("triton/*/_forbid.cubin"))) == 1


def test_a_damaged_kernel_counts_as_missing(node, kernels):
    (cubin,) = kernels.glob("triton/*/_activate.cubin")
    cubin.write_bytes(cubin.read_bytes()[:100])
    assert "lacks the Triton kernel _activate" in output_of(node.generate("--kernel_dir", kernels), 2)


def test_a_folder_for_another_gpu_or_version_is_refused(node, kernels):
    metadata = node.folder / "site" / "torch-0.1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: torch\nVersion: 0.1\n")
    path = os.pathsep.join([str(metadata.parent), node.env["PYTHONPATH"]])
    before = snapshot(kernels)
    error = output_of(node.warm("--kernel_dir", kernels, STAND_IN_SM="89", PYTHONPATH=path), 2)
    assert "GPU: SM90 in the folder, SM89 here" in error
    assert "in the folder, 0.1 here" in error
    assert snapshot(kernels) == before


def test_a_kernel_after_ready_is_a_fault_and_is_not_built_beside_a_folder(node, kernels):
    log = output_of(node.generate("--kernel_dir", kernels, STAND_IN_AFTER_READY="new_triton_kernel"), 2)
    assert "ERROR Fault: the Triton kernel _activate was first needed after start-up" in log
    assert "Building the " not in log


def test_without_a_folder_servers_share_a_cache_and_report_a_late_kernel(node):
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(node.generate)
        late = pool.submit(node.generate, STAND_IN_AFTER_READY="new_triton_kernel")
    assert "Fault:" not in output_of(plain.result())
    assert "ERROR Fault: the Triton kernel _activate" in output_of(late.result())
    node.lose_compilers()
    assert_generated_without_building(node.generate())

    log = output_of(node.generate(**caches_in(os.devnull)), 2)
    assert "every start builds its kernels again" in log
    assert "this node has no C compiler" in log


@needs_flashinfer
def test_flashinfer_modules_and_cubins_outlast_a_killed_build_and_travel(node, kernels, make_read_only):
    cubin = node.folder / "repository" / "release" / "fmha" / "one.cubin"
    cubin.parent.mkdir(parents=True)
    cubin.write_bytes(b"machine code")
    node.env["STAND_IN_BEFORE_READY"] = "cubin flashinfer_module"
    error = output_of(node.generate("--kernel_dir", kernels), 2)
    assert "lacks the trtllm-gen file release/fmha/one.cubin" in error
    assert not list(node.folder.glob("caches/**/*.cubin"))

    killer = node.folder / "killer"  # stands in for the linker, whose output is then half written
    killer.write_text('#!/bin/sh\necho half > answer.so\nkill -KILL "$STAND_IN_PID"\n')
    killer.chmod(0o755)
    killed = node.warm("--kernel_dir", kernels, CXX=str(killer), TMPDIR=str(node.folder))
    assert killed.returncode == -signal.SIGKILL, killed.stdout
    assert "Building the FlashInfer module answer" in output_of(node.warm("--kernel_dir", kernels))
    moved = kernels.rename(node.folder / "moved")
    before = make_read_only(moved)
    node.lose_compilers()
    assert_generated_without_building(node.generate("--kernel_dir", moved, **caches_in(os.devnull)))
    assert snapshot(moved) == before


@needs_flashinfer
def test_a_module_that_cannot_be_built_is_a_setup_error(node, kernels):
    node.lose_compilers()
    node.env |= {"STAND_IN_BEFORE_READY": "cubin flashinfer_module"}
    cubin = node.folder / "cubins" / "release" / "fmha" / "one.cubin"
    cubin.parent.mkdir(parents=True)
    cubin.write_bytes(b"machine code")
    node.env["FLASHINFER_CUBIN_DIR"] = str(node.folder / "cubins")
    assert "lacks the FlashInfer module answer." in output_of(node.generate("--kernel_dir", kernels), 2)
    assert "answer has to be built, and this node lacks nvcc" in output_of(node.generate(), 2)


@pytest.mark.parametrize(
    ("flags", "message"), [([], "needs --kernel_dir"), (["--kernel_dir", "kernels"], "runs on the CPU")]
)
def test_warm_needs_a_folder_and_a_gpu(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["warm", str(write_config(tmp_path / "model")), "--device", "cpu", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
def test_a_gpu_starts_from_a_moved_read_only_folder_with_no_compiler(tmp_path, make_read_only):
    model, caches = write_config(tmp_path / "model", **SHAPE), tmp_path / "caches"
    env = environment(TLLM_FMHA_LIBS="flashinfer_xqa,native")
    print(output_of(run(*COMMAND, "warm", model, *SMALL, "--kernel_dir", tmp_path / "built", env=env)))
    kernels = (tmp_path / "built").rename(tmp_path / "moved")
    assert len(list(kernels.glob("flashinfer/xqa_*/*.so"))) == 1
    before = make_read_only(kernels)

    env = without_compilers(env, tmp_path / "bin") | caches_in(caches)
    flags = (*SMALL, "--kernel_dir", kernels, "--load_format", "dummy")
    flags += ("--set", "kv_cache_config.max_tokens=4096")
    with ThreadPoolExecutor() as pool:
        other_dtype = pool.submit(
            run, *COMMAND, model, *flags, "--port", 0, "--kv_cache_dtype", "fp8", env=env
        )
        with serving(tmp_path, model, *flags, env=env) as server:
            prompts = [[5], [6] * 16, [7] * 150]
            body = {"model": server.model, "prompt": prompts, "max_tokens": 8, "ignore_eos": True}
            reply = server.http.post("/v1/completions", json=body)
            assert reply.status_code == 200, reply.text
            assert reply.json()["usage"]["completion_tokens"] == 24
            served = {row["phase"]: row["library"] for row in server.routes() if row["calls"]}
            assert served == {"prefill": "native", "decode": "flashinfer_xqa"}

    assert not any(words in server.log for words in ("Building the ", "Building Triton", "Fault:"))
    error = output_of(other_dtype.result(), 2)
    assert "lacks the Triton kernel _write_kv" in error
    assert "fmha-serve warm" in error
    assert snapshot(kernels) == before
    assert not [path for path in caches.rglob("*") if path.suffix in (".so", ".cubin", ".ninja")]
