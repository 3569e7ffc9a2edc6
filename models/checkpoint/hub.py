"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub. Each call fetches only its part."""

import glob
import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fmha_serve.core.errors import ConfigError

CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json")
TOKENIZER_FILES = (
    "config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
WEIGHT_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHT_FILE = "model.safetensors"


def config_folder(model: str, revision: str | None = None, *, also: Sequence[str] = ()) -> Path:
    """A folder with `config.json`, and with the other `CONFIG_FILES` that the checkpoint has."""
    folder = _fetch(model, revision, [*CONFIG_FILES, *also], progress=False)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{model} has no config.json. Name a checkpoint in the Hugging Face format.")
    return folder


def tokenizer_folder(name: str, revision: str | None = None) -> Path:
    """A folder for `AutoTokenizer.from_pretrained`."""
    return _fetch(name, revision, TOKENIZER_FILES, progress=False)


def weight_files(model: str, revision: str | None = None) -> list[Path]:
    """The checkpoint's safetensors files. A download shows its progress."""
    # Going by the index leaves out the second copy of the weights that some repositories hold.
    index = read_json(config_folder(model, revision, also=[WEIGHT_INDEX]) / WEIGHT_INDEX)
    files = index.get("weight_map", {})
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ConfigError(f"The weight_map in {WEIGHT_INDEX} of {model} must name a file for each tensor.")
    names = sorted(set(files.values())) or [SINGLE_WEIGHT_FILE]
    folder = _fetch(model, revision, [glob.escape(name) for name in names], progress=True)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ConfigError(
            f"{model} lacks {', '.join(missing)}. Weights must be in the safetensors format; "
            "to run with random weights, pass --load_format dummy."
        )
    return [folder / name for name in names]


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return content


def _fetch(name: str, revision: str | None, patterns: Sequence[str], *, progress: bool) -> Path:
    # pathlib's own forms raise for an unknown user, an overlong name or a parent that cannot be entered.
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        return folder
    if os.path.isfile(folder):
        raise ConfigError(f"{name} is a file. Name the checkpoint's folder: {folder.parent}")

    # Imported late: it is slow to load, and reads variables that env_overrides may set.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if progress else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except errors.HFValidationError as error:
        raise ConfigError(f"{name} is neither a folder nor a Hugging Face name (owner/model).") from error
    except errors.GatedRepoError as error:
        raise ConfigError(
            f"{name} is gated. Accept its terms on the Hugging Face Hub, then set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ConfigError(
            f"{name} is not a folder, and the Hugging Face Hub has no model of that name. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ConfigError(f"{name} has no revision {revision!r}. Check --revision.") from error
    except Exception as error:  # a broken transfer raises its HTTP client's errors, which differ by version
        raise ConfigError(
            f"{name} is not a folder, and cannot be fetched from the Hugging Face Hub. Check the name"
            f"{', the revision' if revision else ''} and the network, or name a folder.\n"
            f"The cause: {' '.join(str(error).split())}"
        ) from error
