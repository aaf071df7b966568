"""Install packages from conda-forge into a folder: fetch_tools.py [--windows] FOLDER SPEC..."""

import argparse
import asyncio
import json
import shutil
from pathlib import Path

import rattler

WINDOWS_10 = rattler.GenericVirtualPackage(
    rattler.PackageName("__win"), rattler.Version("10"), rattler.BuildString("0")
)


async def install(prefix: Path, specs: list[str], windows: bool) -> None:
    platform = rattler.Subdir("win-64") if windows else rattler.Subdir.current()
    system = [WINDOWS_10] if windows else rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, platforms=[platform, "noarch"], virtual_packages=system)
    await rattler.install(records, prefix, platform=platform, show_progress=False)
    for noted in prefix.glob("conda-meta/*.json"):  # for what goes into a wheel
        package = json.loads(noted.read_text())
        if (licenses := Path(package["extracted_package_dir"], "info/licenses")).is_dir():
            shutil.copytree(licenses, prefix / "licenses" / package["name"], dirs_exist_ok=True)
    (prefix / "complete").touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--windows", action="store_true")
    parser.add_argument("folder", type=Path)
    parser.add_argument("specs", nargs="+")
    args = parser.parse_args()
    asyncio.run(install(args.folder, args.specs, args.windows))
