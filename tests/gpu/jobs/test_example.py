"""The C++ example on cuBLAS, beside the same program on the CPU. A rehearsal has only that one."""

import os
import subprocess
from pathlib import Path

import pytest

from processes import GPUS


@pytest.mark.parametrize("ranks", sorted({1, min(2, GPUS or 1)}))
def test_the_example_learns_as_on_the_cpu(ranks, tmp_path):
    folder = Path(os.environ["OVERSPILL_CHECK_PROGRAMS"])
    on_cpu = folder / "mlp_without_blas"
    words = [Path(__file__).parents[1] / "compare_example", on_cpu]
    words += [folder / "mlp_cuda" if GPUS else on_cpu, str(ranks)]
    libraries = [str(folder), os.environ["OVERSPILL_CHECK_LIBRARIES"]]
    libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    variables = os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, libraries))}
    subprocess.run(words, cwd=tmp_path, env=variables, check=True)
