"""Quantizes the linear layers of a Hugging Face model, into a folder that Transformers loads."""

from __future__ import annotations

import argparse
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import calibration
import jax
import model_folder
import numpy as np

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


def by_name(weights: dict[str, np.ndarray], format: str) -> dict[str, calibration.Layer]:
    """Rounds to nearest, for any model. One that only multiplies stands in for it."""
    sets = fused_sets(weights)

    def stand_in(weights: dict[str, Any], inputs: dict[str, Any]) -> list[Any]:
        return [weights[name] @ inputs[layer] for layer, names in sets.items() for name in names]

    inputs = {
        layer: np.zeros(weights[names[0]].shape[1], np.float32) for layer, names in sets.items()
    }
    small, _ = jaxcast.quantize_weights(
        stand_in, weights, [inputs], FORMATS[format], calibrate=False
    )
    return {
        name: calibration.Layer(calibration.with_better_scales(q, weights[name]))
        for name, q in jax.device_get(small).items()
        if isinstance(q, Quantized)
    }


def quantized_layers(
    source: Path, tensors: dict[str, Any], names: list[str], format: str, text: str | None
) -> dict[str, calibration.Layer]:
    """Calibrated on `text`, unless that is None."""
    if text is None:
        return by_name({name: tensors[name] for name in names}, format)
    config = model_folder.read_config(source)
    used = model_folder.model_tensors(source, config, tensors)
    windows = calibration.windows_of(source, config, text)
    print(f"Calibrating on {sum(map(len, windows)):,} tokens")
    return calibration.quantized_layers(
        config, used, dict.fromkeys(names, FORMATS[format]), windows
    )


def why_it_cannot_run(source: Path, tensors: dict[str, Any]) -> str | None:
    try:
        model_folder.model_tensors(source, model_folder.read_config(source), tensors)
        model_folder.read_tokenizer(source)
    except (OSError, ValueError) as error:
        return str(error)
    return None


def activations_for(format: str, scales: str | None) -> Any:
    if scales is not None and scales not in ACTIVATIONS[format]:
        raise ValueError(
            f"Servers take no {scales} scales for activations beside {format}. "
            f"Give --activations {' or '.join(ACTIVATIONS[format])}."
        )
    return None if scales is None else ACTIVATIONS[format][scales]


def without_the_worst(
    layers: dict[str, calibration.Layer], count: int
) -> dict[str, calibration.Layer]:
    """Leaves out the `count` layers with the largest errors. A fused set is one layer."""
    sets = fused_sets(layers)
    errors = {fused: max(layers[name].error for name in names) for fused, names in sets.items()}
    wide = []
    for fused in sorted(errors, key=errors.__getitem__, reverse=True)[:count]:
        print(f"Keeping {fused} wide: its result would change by {errors[fused]:.1%}")
        wide += sets[fused]
    return {name: layer for name, layer in layers.items() if name not in wide}


def quantize_model(
    source: Path,
    format: str,
    output: Path,
    layers: str = LINEAR,
    *,
    activations: str | None = None,
    keep_wide: int = 0,
    text: str | None = None,
    calibrate: bool = True,
) -> None:
    input_format = activations_for(format, activations)
    config = model_folder.read_json(source / "config.json")
    tensors = checkpoint.load(source)
    if config.get("quantization_config") or any(isinstance(x, Quantized) for x in tensors.values()):
        raise ValueError(f"{source} is quantized already. Start from the dense model.")
    before = sum(x.nbytes for x in tensors.values())
    names = [name for name, x in tensors.items() if x.ndim == 2 and re.search(layers, name)]
    if not names:
        raise ValueError(
            f"No matrix is named like {layers!r}. Pick the nn.Linear ones with --layers."
        )
    if keep_wide >= (count := len(fused_sets(names))):
        raise ValueError(f"There are only {count} layers, so --keep-wide must be fewer.")

    if activations == "static" or keep_wide or text is not None:
        if not calibrate:
            raise ValueError("--activations static, --keep-wide and --text all need calibration.")
    elif calibrate and (problem := why_it_cannot_run(source, tensors)):
        print(f"Rounding to nearest, since it cannot run the model to calibrate it. {problem}")
        calibrate = False
    if calibrate and text is None:
        text = calibration.DEFAULT_TEXT
    found = quantized_layers(source, tensors, names, format, text)
    if left := [name for name in names if name not in found]:
        print(f"Leaving {len(left)} of the named matrices dense, such as {left[0]}")
    if keep_wide:
        found = without_the_worst(found, keep_wide)

    error = energy = 0.0
    for name, layer in found.items():
        exact, tensors[name] = tensors[name].astype(np.float32), layer.weight
        rounded = np.asarray(jaxcast.dequantize(layer.weight, "float32"))
        error += np.square(rounded - exact).sum(dtype=float)
        energy += np.square(exact).sum(dtype=float)
        if activations == "static":
            tensors[f"{name.removesuffix('.weight')}.input_scale"] = scale_for(layer.amax, format)
    write_folder(source, output, config, tensors, input_format)

    size = sum(tensors[name].nbytes for name in found)
    count = sum(tensors[name].data.size for name in found)
    print(f"{len(found)} linear layers in {format}: {8 * size / count:.2f} bits a weight")
    print(f"RMS error over the weights' RMS: {np.sqrt(error / energy):.2%}")
    if calibrate:
        errors = [layer.error for layer in found.values()]
        print(f"Change in a layer's result: median {np.median(errors):.2%}, most {max(errors):.2%}")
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
    add("--no-calibration", action="store_true", help="round to nearest, which is quicker")
    options = parser.parse_args()
    if options.keep_wide < 0:
        parser.error("--keep-wide cannot be negative")
    output = options.output or Path(f"{Path(options.model).resolve().name}-{options.format}")
    try:
        if output.exists() and any(output.iterdir()):
            raise ValueError(f"{output} is not empty. Remove it, or choose another --output.")
        text = read_text(options.text) if options.text else None
        quantize_model(
            model_folder.find(options.model),
            options.format,
            output,
            options.layers,
            activations=options.activations,
            keep_wide=options.keep_wide,
            text=text,
            calibrate=not options.no_calibration,
        )
    except (OSError, ValueError, re.error) as error:
        raise SystemExit(f"Cannot quantize {options.model}: {error}") from None


if __name__ == "__main__":
    main()
