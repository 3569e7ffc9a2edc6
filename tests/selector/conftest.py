import pytest

from fmha_serve.backends.registry import libraries


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution that offers these objects as libraries."""

    def install(*targets):
        folder = tmp_path / "extra_libraries-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("Name: extra-libraries\nVersion: 1.0\n")
        lines = [f"entry{number} = {target}" for number, target in enumerate(targets)]
        (folder / "entry_points.txt").write_text("\n".join(["[fmha_serve.libraries]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)
        libraries.cache_clear()

    yield install
    libraries.cache_clear()
