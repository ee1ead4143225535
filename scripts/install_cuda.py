"""Installs the CUDA toolkit that wheels and packs are built with. The argument is a new folder.

PyPI has no nvcc for CUDA 12, so it comes from conda-forge.
"""

from __future__ import annotations

import asyncio
import sys

import rattler

#: The first release that knows Blackwell. Every driver from 525 on runs what it builds.
VERSION = "12.8"
PACKAGES = ("cuda-nvcc-impl", "cuda-nvtx-dev", "cuda-cuobjdump", "cuda-nvdisasm", "libcublas-dev")


def is_needed(name: str) -> bool:
    """Leaves out half a gigabyte of run-time libraries, and a libstdc++ that builds might link."""
    return name in PACKAGES or (name.startswith("cuda-") and name != "cuda-nvrtc")


async def install(folder: str) -> None:
    solved = await rattler.solve(
        ["conda-forge"],
        [f"cuda-version={VERSION}", *PACKAGES],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    needed = [record for record in solved if is_needed(record.name.normalized)]
    await rattler.install(needed, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
