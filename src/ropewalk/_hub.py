"""Finds a model's files, and says in one line why it cannot."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

_MOST_OF_TOKENIZER, _MOST_OF_CONFIG = 200, 20  # MB; the largest have 35 and 2
Source = str | os.PathLike[str]


def read_config(source: Source) -> dict[str, Any]:
    """The contents of a config file, or of config.json in a folder or a hub repository."""
    path = Path(os.path.expanduser(source))
    return read_json(path if path.is_file() else model_file(source, "config.json"))


def model_file(source: Source, name: str) -> Path:
    """A file of a model's folder or hub repository."""
    folder = Path(os.path.expanduser(source))
    if folder.is_file():
        raise ValueError(f"{source} is a file; name the folder that holds the model")
    if folder.is_dir():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{source} has no {name}")
        return folder / name
    if not isinstance(source, str) or source.endswith(".json"):
        raise FileNotFoundError(f"{source} does not exist")
    return _download(source, name)


def read_json(path: Path) -> dict[str, Any]:
    most = _MOST_OF_TOKENIZER if path.name.startswith("tokenizer") else _MOST_OF_CONFIG
    if path.stat().st_size > most * 10**6:
        raise ValueError(f"{path} is over {most} MB, too large for a config")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a JSON {type(content).__name__}, not an object")
    return content


def _download(name: str, file: str) -> Path:
    try:
        return Path(hf_hub_download(name, file))
    except errors.HFValidationError:
        raise FileNotFoundError(f"{name} does not exist, and is not a hub id") from None
    except errors.GatedRepoError:
        raise PermissionError(f"{name} is gated; accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(f"{name} is neither a folder nor a model that the hub shows you") from None
    except errors.LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            raise _refusal(name, error.__cause__) from None
        raise ConnectionError(f"{name} is not a folder or a downloaded model, and the hub cannot be reached") from None
    except errors.EntryNotFoundError:
        raise FileNotFoundError(f"{name} has no {file} on the hub") from None
    except errors.HfHubHTTPError as error:
        raise _refusal(name, error) from None


def _refusal(name: str, error: errors.HfHubHTTPError) -> OSError:
    return OSError(f"{name} is not a folder, and the hub answers {error.response.status_code} for it")
