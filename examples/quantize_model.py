"""Quantizes the linear layers of a Hugging Face model, into a folder that Transformers loads."""

from __future__ import annotations

import argparse
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import calibration
import jax
import model_folder
import numpy as np
from tqdm import tqdm

import jaxcast
from jaxcast import Quantized, ScaledFormat, checkpoint

#: Transformers rounds scales to the model's dtype, so these have bfloat16 ones to begin with.
FORMATS: dict[str, Any] = {
    "int8": ScaledFormat("int8", -1, scale="bfloat16"),
    "int4": ScaledFormat("int4", 32, scale="bfloat16", zero_point=True),
    "fp8": ScaledFormat("float8_e4m3fn", -1, scale="bfloat16"),
    "mxfp8": "mxfp8_e4m3",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}
#: The formats of activations that servers take beside each format of weights.
ACTIVATIONS: dict[str, dict[str, Any]] = {
    "int8": {"dynamic": ScaledFormat("int8", -1), "static": ScaledFormat("int8")},
    "int4": {"dynamic": ScaledFormat("int8", -1)},
    "fp8": {"dynamic": ScaledFormat("float8_e4m3fn", -1), "static": ScaledFormat("float8_e4m3fn")},
    "mxfp8": {"dynamic": "mxfp8_e4m3"},
    "mxfp4": {"dynamic": "mxfp4"},
    "nvfp4": {"static": "nvfp4"},
}
#: The magnitude that a whole-array scale of 1 just covers. NVFP4's includes its block's scale.
LARGEST = {"int8": 127, "fp8": 448, "nvfp4": 448 * 6}
#: Tensors are not labelled by their layer's class. These are nn.Linear in the Llama family.
LINEAR = r"(_proj|\.dense|\.fc\d?)\.weight$"
#: Servers fuse each of these sets of layers, and then need one format and one tensor scale for it.
FUSED = {
    r"\b[qkv]_proj": "qkv_proj",
    r"\b(gate|up)_proj": "gate_up_proj",
    r"\bw[13]\b": "w13",
    r"\b(q_a_proj|kv_a_proj_with_mqa)": "qkv_a_proj",
}


def fused_sets(names: Iterable[str]) -> dict[str, list[str]]:
    """The names of the weights in each layer, as a server sees the layers."""
    sets: dict[str, list[str]] = {}
    for name in names:
        layer = name.removesuffix(".weight")
        for pattern, fused in FUSED.items():
            layer = re.sub(pattern, fused, layer)
        sets.setdefault(layer, []).append(name)
    return sets


def scale_for(amax: float, format: str) -> np.float32:
    """The whole-array scale under which nothing up to `amax` is clipped."""
    return np.float32(amax) / LARGEST[format] or np.float32(1)


def scale_rounding(format: str) -> Any:
    """Of the three rules for MX scales, "even" gives weights the least error."""
    return "even" if format.startswith("mx") else None


def quantized(weights: dict[str, np.ndarray], format: str) -> Iterator[tuple[str, Quantized]]:
    """Each weight in that format, on the host, with a progress bar."""
    for names in tqdm(fused_sets(weights).values(), "Quantizing", unit="layer", leave=False):
        options = {"scale_rounding": scale_rounding(format)}
        amaxes = [np.abs(weights[name].astype(np.float32)).max() for name in names]
        if not np.isfinite(amaxes).all():
            raise ValueError(f"{' or '.join(names)} holds NaN or infinity.")
        if format == "nvfp4":
            options["tensor_scale"] = scale_for(max(amaxes), format)
        for name in names:
            yield name, jax.device_get(jaxcast.quantize(weights[name], FORMATS[format], **options))


def activations_for(format: str, scales: str | None) -> Any:
    if scales is not None and scales not in ACTIVATIONS[format]:
        raise ValueError(
            f"Servers take no {scales} scales for activations beside {format}. "
            f"Give --activations {' or '.join(ACTIVATIONS[format])}."
        )
    return None if scales is None else ACTIVATIONS[format][scales]


def without_the_worst(
    weights: dict[str, np.ndarray], measured: dict[str, calibration.Layer], count: int
) -> dict[str, np.ndarray]:
    """Leaves out the `count` layers with the largest errors. A fused set is one layer."""
    sets = fused_sets(name for name in weights if name in measured)
    if count >= len(sets):
        raise ValueError(f"There are only {len(sets)} layers, so --keep-wide must be fewer.")
    errors = {layer: max(measured[name].error for name in names) for layer, names in sets.items()}
    wide = []
    for layer in sorted(errors, key=errors.__getitem__, reverse=True)[:count]:
        print(f"Keeping {layer} wide: its result would change by {errors[layer]:.1%}")
        wide += sets[layer]
    return {name: w for name, w in weights.items() if name not in wide}


def quantize_model(
    source: Path,
    format: str,
    output: Path,
    layers: str = LINEAR,
    *,
    activations: str | None = None,
    keep_wide: int = 0,
    text: str = calibration.DEFAULT_TEXT,
) -> None:
    input_format = activations_for(format, activations)
    config = model_folder.read_json(source / "config.json")
    tensors = checkpoint.load(source)
    if config.get("quantization_config") or any(isinstance(x, Quantized) for x in tensors.values()):
        raise ValueError(f"{source} is quantized already. Start from the dense model.")
    before = sum(x.nbytes for x in tensors.values())
    weights = {name: x for name, x in tensors.items() if x.ndim == 2 and re.search(layers, name)}
    if not weights:
        raise ValueError(
            f"No matrix is named like {layers!r}. Pick the nn.Linear ones with --layers."
        )

    if activations == "static" or keep_wide:
        rule = scale_rounding(format)
        recipe = jaxcast.Recipe(input_format, FORMATS[format], None, scale_rounding=rule)
        measured = calibration.calibrate(source, tensors, recipe, text)
        weights = without_the_worst(weights, measured, keep_wide)
        if activations == "static":
            for name in weights.keys() & measured.keys():
                module = name.removesuffix(".weight")
                tensors[f"{module}.input_scale"] = scale_for(measured[name].amax, format)

    error = energy = 0.0
    for name, q in quantized(weights, format):
        exact = weights[name].astype(np.float32)
        error += np.square(np.asarray(jaxcast.dequantize(q, "float32")) - exact).sum(dtype=float)
        energy += np.square(exact).sum(dtype=float)
        tensors[name] = q
    write_folder(source, output, config, tensors, input_format)

    count = sum(w.size for w in weights.values())
    size = sum(tensors[name].nbytes for name in weights)
    print(f"{len(weights)} linear layers in {format}: {8 * size / count:.2f} bits a weight")
    print(f"RMS error over the weights' RMS: {np.sqrt(error / energy):.2%}")
    after = (output / "model.safetensors").stat().st_size
    print(f"The whole model: {before / 1e6:.1f} MB before, {after / 1e6:.1f} MB in {output}")


def write_folder(
    source: Path, output: Path, config: dict[str, Any], tensors: dict[str, Any], activations: Any
) -> None:
    # Transformers takes the 4-bit floats in bfloat16 models only.
    config = {key: value for key, value in config.items() if key != "torch_dtype"}
    config["dtype"] = "bfloat16"
    config["quantization_config"] = checkpoint.quantization_config(tensors, activations=activations)
    output.mkdir(parents=True, exist_ok=True)
    checkpoint.save(
        output / "model.safetensors", tensors, layout="compressed-tensors", activations=activations
    )
    for pattern in model_folder.SIDE_FILES:
        for path in source.glob(pattern):
            if not path.name.endswith(".index.json"):
                shutil.copyfile(path, output / path.name)
    (output / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=model_folder.MODEL, help="a folder, or a name on the hub")
    add("--format", choices=FORMATS, default="nvfp4")
    add("--output", type=Path, help="a new folder (default: <model>-<format>)")
    add("--layers", default=LINEAR, help="a regular expression for weights' names")
    add(
        "--activations",
        choices=["dynamic", "static"],
        help="have the server round the layers' inputs too, with scales that it finds as it runs "
        "(dynamic) or that are calibrated now (static)",
    )
    add("--keep-wide", type=int, default=0, metavar="N", help="leave the N worst layers dense")
    add("--text", type=Path, help="a file to calibrate on (default: part of Python's manual)")
    options = parser.parse_args()
    if options.keep_wide < 0:
        parser.error("--keep-wide cannot be negative")
    if options.text and not (options.activations == "static" or options.keep_wide):
        parser.error("--text is for calibrating, so it needs --activations static or --keep-wide")
    output = options.output or Path(f"{Path(options.model).resolve().name}-{options.format}")
    try:
        if output.exists() and any(output.iterdir()):
            raise ValueError(f"{output} is not empty. Remove it, or choose another --output.")
        text = read_text(options.text) if options.text else calibration.DEFAULT_TEXT
        quantize_model(
            model_folder.find(options.model),
            options.format,
            output,
            options.layers,
            activations=options.activations,
            keep_wide=options.keep_wide,
            text=text,
        )
    except (OSError, ValueError, re.error) as error:
        raise SystemExit(f"Cannot quantize {options.model}: {error}") from None


if __name__ == "__main__":
    main()
