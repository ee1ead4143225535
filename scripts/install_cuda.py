"""Installs the CUDA toolkit that wheels and packs are built with. The argument is its folder.

PyPI has no nvcc for CUDA 12, so it comes from conda-forge.
"""

from __future__ import annotations

import asyncio
import sys

import rattler

#: The first release that knows Blackwell. Every driver from 525 on runs what it builds.
VERSION = "12.8"
PACKAGES = ("cuda-nvcc-impl", "cuda-nvtx-dev", "cuda-cuobjdump", "cuda-nvdisasm", "libcublas-dev")


async def install(folder: str) -> None:
    solved = await rattler.solve(
        ["conda-forge"],
        [f"cuda-version={VERSION}", *PACKAGES],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    # The others include a libstdc++, which builds might link in place of the system's.
    nvidias = [r for r in solved if r.name.normalized.startswith(("cuda-", "libcublas"))]
    await rattler.install(nvidias, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
