"""Compiles the native kernels for the host, under ASan and UBSan.

`make test-arm` sets two environment variables. With ARM_CXX, that compiler builds the programs for
AArch64, and qemu runs them. With ARM_BUILD too, they take their kernels from that folder of
CMake's, optimised as users get them, and have no sanitizers.
"""

import atexit
import functools
import os
import platform
import subprocess
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"

ARM_CXX, ARM_BUILD = os.environ.get("ARM_CXX"), os.environ.get("ARM_BUILD")
IS_ARM = bool(ARM_CXX) or platform.machine() in ("aarch64", "arm64")
SETS = ("portable", "neon") if IS_ARM else ("portable", "avx2", "avx512")

_SANITIZERS = [] if ARM_BUILD else ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_FLAGS = ["-std=c++17", *_SANITIZERS, "-I", CSRC]
_FLAGS += ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas", "-Wno-psabi"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = ["-mavx512bw", "-mavx512dq", "-mavx512vl"]
_SIMDE = ["-DSIMDE_ENABLE_NATIVE_ALIASES", "-include", "simde/x86/avx512.h"]
_ARM_OPTIONS = {
    "portable": ["-ffp-contract=off"],
    "neon": ["-ffp-contract=off", "-DJAXCAST_NEON", "-march=armv8.2-a+dotprod"],
}


def _processor_has(options):
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
    return all(option.removeprefix("-m") in flags for option in options)


def _options(config):
    """The compiler's options for each set. A processor without AVX-512 emulates it with SIMDe."""

    def lacks(what):
        stop = pytest.fail if "native" in config.getoption("--require") else pytest.skip
        stop(f"running every instruction set needs {what}")

    if IS_ARM:
        return _ARM_OPTIONS
    if platform.machine() != "x86_64" or not _processor_has(_AVX2):
        lacks("an x86-64 processor with AVX2")
    avx512 = _AVX512
    if not _processor_has([*_AVX512, "avx512_vnni"]):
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


def _compile(*arguments):
    subprocess.run([ARM_CXX or "g++", *_FLAGS, *arguments], check=True)


def emulator(processor="neoverse-n1"):
    """The command that runs a program of ARM_CXX's. This processor is Graviton 2's."""
    libc = subprocess.check_output([ARM_CXX, "-print-file-name=libc.so.6"], text=True).strip()
    # The leak checker needs ptrace, which qemu lacks.
    qemu = ["env", "ASAN_OPTIONS=detect_leaks=0", "qemu-aarch64"]
    return [*qemu, "-cpu", processor, "-L", Path(libc).resolve().parents[1]]


@functools.cache
def _object(source, name, *options):
    if ARM_BUILD:
        return Path(ARM_BUILD, f"CMakeFiles/{name}.dir/csrc/cpu/{source}.o")
    path = Path(_folder().name, f"{name}_{source}.o")
    _compile(*options, "-c", CSRC / "cpu" / source, "-o", path)
    return path


def program(config, main, kernels, *options):
    """Builds native/`main` with these files of csrc/cpu. Returns a function that runs it."""
    sets = _options(config)
    objects = [_object(source, name, *sets[name]) for name in SETS for source in kernels]
    path = Path(_folder().name, Path(main).stem)
    _compile(*options, HERE / "native" / main, *objects, "-o", path)
    command = [*emulator(), path] if ARM_CXX else [path]

    def run(requests):
        done = subprocess.run(command, input=b"".join(requests), capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return run
