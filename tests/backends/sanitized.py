"""Compiles the native kernels for the host, under ASan and UBSan."""

import atexit
import functools
import platform
import subprocess
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"

_FLAGS = ["-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-I", CSRC]
_FLAGS += ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas", "-Wno-psabi"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = ["-mavx512bw", "-mavx512dq", "-mavx512vl"]
_SIMDE = ["-DSIMDE_ENABLE_NATIVE_ALIASES", "-include", "simde/x86/avx512.h"]

SETS = ("portable", "avx2", "avx512")


def _processor_has(options):
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
    return all(option.removeprefix("-m") in flags for option in options)


def _options(config):
    """The compiler's options for each set. A processor without AVX-512 emulates it with SIMDe."""

    def lacks(what):
        stop = pytest.fail if "native" in config.getoption("--require") else pytest.skip
        stop(f"running every instruction set needs {what}")

    if platform.machine() != "x86_64" or not _processor_has(_AVX2):
        lacks("an x86-64 processor with AVX2")
    avx512 = _AVX512
    if not _processor_has(_AVX512):
        avx512 = _SIMDE
        version = b"#if SIMDE_VERSION < HEDLEY_VERSION_ENCODE(0, 8, 0)\n#error\n#endif\n"
        command = ["g++", "-E", "-xc++", "-", *_SIMDE]
        if subprocess.run(command, input=version, capture_output=True).returncode:
            lacks("AVX-512, or the headers of SIMDe 0.8 or later on CPLUS_INCLUDE_PATH")
    return {
        "portable": [],
        "avx2": ["-DJAXCAST_AVX2", *_AVX2],
        "avx512": ["-DJAXCAST_AVX512", *_AVX2, *avx512],
    }


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return folder


@functools.cache
def _object(source, name, *options):
    path = Path(_folder().name, f"{name}_{source}.o")
    subprocess.run(["g++", *_FLAGS, *options, "-c", CSRC / "cpu" / source, "-o", path], check=True)
    return path


def program(config, main, kernels, *options):
    """Builds native/`main` with these files of csrc/cpu. Returns a function that runs it."""
    sets = _options(config)
    objects = [_object(source, name, *sets[name]) for name in SETS for source in kernels]
    path = Path(_folder().name, Path(main).stem)
    subprocess.run(
        ["g++", *_FLAGS, *options, HERE / "native" / main, *objects, "-o", path], check=True
    )

    def run(requests):
        done = subprocess.run([path], input=b"".join(requests), capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return run
