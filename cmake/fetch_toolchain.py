"""Fetch a recent shader compiler and Vulkan headers from conda-forge. The build runs this by itself
when the system's are too old to build upstream, or to give a GPU its matrix instructions."""

import asyncio
import sys
from pathlib import Path

import rattler

# With an older optimizer, glslc accepts extensions that it then fails to compile.
PACKAGES = ["shaderc>=2026.3", "spirv-tools>=2026.4", "libvulkan-headers>=1.4"]


async def install(prefix: Path) -> None:
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
    (prefix / "complete").touch()


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1])))
