"""Where pymoe keeps things between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pymoe"


def prompts_folder() -> Path:
    return cache_folder() / "prompts"


def prompt_notes_folder() -> Path:
    return cache_folder() / "prompt-models"


def hub_folder() -> Path:
    """Hugging Face's cache, by upstream's order of variables."""
    for name, below in (("LLAMA_CACHE", ""), ("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("HF_HOME", "hub")):
        if value := os.environ.get(name):
            return Path(os.path.abspath(os.path.expanduser(value)), below)
    return Path(os.path.abspath(cache_folder().parent), "huggingface/hub")


def hub_repo_folder(repo: str) -> Path:
    return hub_folder() / f"models--{repo.replace('/', '--')}"


def repo_folder(repo: str) -> Path:
    """Where earlier versions downloaded to."""
    return cache_folder() / "models" / repo.replace("/", "--")
