"""The library that `make test-arm` cross-compiles, on emulated processors."""

import subprocess

import pytest
import sanitized

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not sanitized.ARM_BUILD, reason="`make test-arm` runs this"),
]


@pytest.mark.parametrize(
    ("processor", "name"), [("cortex-a72", "portable"), ("neoverse-n1", "NEON")]
)
def test_only_a_processor_with_dot_products_takes_neon(processor, name, tmp_path):
    program, library = tmp_path / "chosen_set", f"{sanitized.ARM_BUILD}/libjaxcast_cpu.so"
    source = sanitized.HERE / "native/chosen_set.cc"
    subprocess.run([sanitized.ARM_CXX, source, "-ldl", "-o", program], check=True)
    command = [*sanitized.emulator(processor), program, library]
    assert subprocess.check_output(command, text=True) == name
