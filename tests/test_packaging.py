"""The project installs whole, and serves from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.server.process import ROOT, environment, serving, write_config

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")

NOT_SHIPPED = (".", "deploy/", "docs/", "tests/")


def run(*words, cwd=ROOT):
    ended = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def files():
    """What git has or would take, so that a new file is checked before it is committed."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return [name for name in names if name and os.path.lexists(ROOT / name)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory, files):
    """A copy, since a stale build/ folder in the checkout would leak into the wheel."""
    folder = tmp_path_factory.mktemp("repository")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "--all"], ["commit", "--message", "Copy the checkout"]):
        run(*git, *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=repository)  # by way of the sdist
    [wheel] = (repository / "dist").glob("*.whl")
    return wheel


def test_the_wheel_holds_every_source_file_and_nothing_else(files, repository, wheel):
    sources = {
        "fmha_serve/" + name.removeprefix("fmha_serve/")
        for name in files
        if "/" in name and not name.startswith(NOT_SHIPPED) and not (repository / name).is_symlink()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_serves(tmp_path, repository, wheel, origin):
    site = tmp_path / "site"
    source = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source, cwd=tmp_path)

    # Python leaves bytecode beside each module that it imports, which shows whose copy ran.
    env = environment(PYTHONPATH=str(site), PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX="")
    model, flags = write_config(tmp_path / "model"), ["--device", "cpu", "--set", "load_format=dummy"]
    with serving(tmp_path, model, *flags, command=[site / "bin" / "fmha-serve"], env=env) as server:
        reply = server.client.completions.create(model="model", prompt=[1, 2, 3], max_tokens=4)
        assert len(reply.choices[0].token_ids) == 4
        assert server.http.get("/version").json() == {"version": wheel.name.split("-")[1]}
    assert list(site.glob("fmha_serve/engine/__pycache__/engine.*"))
