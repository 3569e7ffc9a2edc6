"""A folder of built kernels that any number of processes read and fill at once, with no lock.

An entry is a subfolder, written aside and then renamed into place, so it is whole or absent. The
first to publish it wins. Nothing in it depends on where the folder lies, and reading writes nothing.
"""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fmha_serve.core.errors import SetupError

CHECKSUMS = "sha256.json"


@dataclass(frozen=True)
class KernelFolder:
    path: Path

    def find(self, entry: str) -> dict[str, Path] | None:
        """The entry's files by name, or None if it is absent or damaged, as by a copy that was cut short."""
        folder = self.path / entry
        try:
            checksums = json.loads((folder / CHECKSUMS).read_bytes())
            is_whole = all(_checksum((folder / name).read_bytes()) == checksums[name] for name in checksums)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise SetupError([f"Cannot read the kernel folder {self.path}: {error}"]) from error
        return {name: folder / name for name in checksums} if is_whole else None

    def publish(self, entry: str, files: Mapping[str, bytes]) -> None:
        """Adds the entry, unless a whole one is there."""
        if self.find(entry):
            return
        target = self.path / entry
        checksums = json.dumps({name: _checksum(data) for name, data in files.items()}).encode()
        with self._staging(target) as staging:
            (staging / "new").mkdir()
            for name, data in {**files, CHECKSUMS: checksums}.items():
                (staging / "new" / name).write_bytes(data)
            try:
                if target.exists() and not self.find(entry):
                    target.rename(staging / "damaged")
                (staging / "new").rename(target)
            except OSError:
                if not self.find(entry):  # else another process was first
                    raise

    def publish_file(self, name: str, data: bytes) -> None:
        """For a file whose reader checks it."""
        with self._staging(self.path / name) as staging:
            (staging / "new").write_bytes(data)
            (staging / "new").replace(self.path / name)

    @contextmanager
    def _staging(self, target: Path) -> Iterator[Path]:
        staging = self.path / f".unfinished-{uuid.uuid4().hex}"
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            staging.mkdir()
            yield staging
        except OSError as error:
            raise SetupError([f"Cannot write to the kernel folder {self.path}: {error}"]) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def can_write(folder: Path) -> bool:
    """Makes the folder if it is absent."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def scratch_folder() -> Path:
    """A private folder that lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix="fmha-serve-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
