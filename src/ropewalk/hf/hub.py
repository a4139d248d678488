"""Finds a model's config, and says in one line why it cannot."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

_LARGEST_CONFIG = 50_000_000  # bytes; those with 20,000 class labels have 2 MB


def read_config(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The contents of a config file, or of config.json in a folder or a hub repository."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "config.json"
        if not path.is_file():
            raise FileNotFoundError(f"{source} has no config.json; name the folder that save_pretrained wrote")
    elif not path.exists():
        if not isinstance(source, str) or source.endswith(".json"):
            raise FileNotFoundError(f"{source} does not exist")
        path = _download(source)
    if path.stat().st_size > _LARGEST_CONFIG:
        raise ValueError(f"{path} is over {_LARGEST_CONFIG // 10**6} MB, too large for a config; name its config.json")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a JSON {type(config).__name__}; a model's config is an object")
    return config


def _download(name: str) -> Path:
    try:
        return Path(hf_hub_download(name, "config.json"))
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
        raise FileNotFoundError(f"{name} has no config.json on the hub") from None
    except errors.HfHubHTTPError as error:
        raise _refusal(name, error) from None


def _refusal(name: str, error: errors.HfHubHTTPError) -> OSError:
    return OSError(f"{name} is not a folder, and the hub answers {error.response.status_code} for it")
