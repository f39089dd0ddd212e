"""From a path to a function that reads each tensor. Every header is checked before any body."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from jaxcast._layouts import codes, files, folders, models, own, scalars
from jaxcast._layouts.compressed import CONFIG_KEY, METHOD
from jaxcast._layouts.documents import parse_json
from jaxcast._layouts.files import Header, Readers, Stored
from jaxcast._layouts.folders import Description


def raw_readers(path: Path) -> Readers:
    """Readers of the tensors as they are stored."""
    found: Readers = {}
    for header, promised in _headers(path):
        # An index of our own layout may use the names that only its metadata knows.
        if own.KEY not in header.metadata:
            _check_promises(header.path, promised, set(header.tensors))
        _add(found, files.readers_of(header.tensors), header.path)
    return found


def readers(path: Path) -> Readers:
    """Readers of arrays, and of whole `Quantized` values."""
    found: Readers = {}
    foreign: list[Header] = []
    for header, promised in _headers(path):
        names = set(header.tensors)
        _add(found, scalars.readers(header), header.path)
        if own.KEY in header.metadata:
            ours = own.readers(header)
            _add(found, ours, header.path)
            names.update(ours)
        else:
            foreign.append(header)
        _check_promises(header.path, promised, names)
    for description, headers in _described(path, foreign):
        tensors: dict[str, Stored] = {}
        for header in headers:
            _add(tensors, header.tensors, header.path)
        is_from_save = all(_is_from_save(header) for header in headers)
        _add(found, models.readers(tensors, description, path, is_from_save), path)
    return found


def _is_from_save(header: Header) -> bool:
    return header.metadata.get(CONFIG_KEY, "").startswith(f'{{"quant_method": "{METHOD}", "format"')


def _headers(path: Path) -> list[tuple[Header, list[str]]]:
    """Each file's header, and the tensors that the model's index promises there."""
    if not os.path.lexists(path):
        raise FileNotFoundError(
            f"There is no file or folder {path}. load reads from the disk: for a model on Hugging "
            "Face, pass the folder that huggingface_hub.snapshot_download returns."
        )
    shards = folders.shards(path) if path.is_dir() else {path: []}
    return [(files.read_header(shard), names) for shard, names in shards.items()]


def _check_promises(shard: Path, promised: list[str], names: set[str]) -> None:
    missing = [name for name in promised if name not in names]
    if missing:
        raise ValueError(f"{shard} lacks {missing[0]}, which the model's index puts there.")


def _add(found: dict[str, Any], more: dict[str, Any], shard: Path) -> None:
    twice = sorted(found.keys() & more.keys())
    if twice:
        raise ValueError(f"{twice[0]} is in {shard}, and in another shard too.")
    found.update(more)


def _described(path: Path, headers: list[Header]) -> list[tuple[Description, list[Header]]]:
    """Groups foreign files by what describes them.

    A folder's config.json describes all of its shards. Without one, a file that `save` wrote
    describes itself. A lone file that does not may be described by the folder around it.
    """
    if not headers:
        return []
    folder = Description(None, None)
    if path.is_dir():
        folder = folders.describe(path)
    elif CONFIG_KEY not in headers[0].metadata and codes.has_matrix_of_codes(headers[0].tensors):
        folder = folders.describe(path.parent)
    if folder.config:
        return [(folder, headers)]
    by_text: dict[str, list[Header]] = {}
    for header in headers:
        by_text.setdefault(header.metadata.get(CONFIG_KEY, "{}"), []).append(header)
    return [
        (folder._replace(config=parse_json(text, f"The metadata of {alike[0].path}")), alike)
        for text, alike in by_text.items()
    ]
