"""Models in the folders of LM Studio and Ollama, laid out as those write them."""

import hashlib
import json

from pymoe.models.installed import ollama


def use_home(folder, monkeypatch):
    """So that the user's own models are not seen."""
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama, "SERVICE", folder / "ollama.service")
    monkeypatch.setattr(ollama, "SERVICE_STORES", ())
    return folder


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def layer(store, kind, data):
    digest = hashlib.sha256(data).hexdigest()
    put(store / "blobs" / f"sha256-{digest}", data)
    return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}


def manifest(store, *models, family="qwen3moe", **others):
    layers = [layer(store, "model", model.read_bytes()) for model in models]
    layers += [layer(store, kind, data) for kind, data in others.items()]
    config = layer(store, "config", json.dumps({"model_family": family}).encode())
    return {"schemaVersion": 2, "config": config, "layers": layers}


def add_to_ollama(store, place, *models, **options):
    """`place` is MODEL/TAG in Ollama's library, or all of HOST/NAMESPACE/MODEL/TAG. Returns the blobs."""
    place = f"registry.ollama.ai/library/{place}" if place.count("/") == 1 else place
    put(store / "manifests" / place, written := manifest(store, *models, **options))
    return [store / "blobs" / each["digest"].replace(":", "-") for each in written["layers"]]


def add_to_lm_studio(store, name, model):
    return put(store / name, model.read_bytes())
