"""The fork workflow: upstream at its pin, plus patches/, as a git repository in vendor/llama.cpp.

The build runs this file before the package exists, so it uses the standard library alone.
"""

import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

UPSTREAM_TAG = "upstream"
HOOK_SUBJECT = "pymoe: "  # how a hook's commit begins. Any other is a fix for upstream


class ForkError(Exception):
    pass


def run(*command: str | Path, cwd: Path) -> str:
    # The user's git settings and an enclosing repository must not reach the fork's.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_COMMITTER_NAME": "pymoe", "GIT_COMMITTER_EMAIL": "pymoe@localhost"}
    try:
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise ForkError(f"{command[0]} is not installed") from error
    if done.returncode:
        raise ForkError(f"{' '.join(map(str, command[:3]))} failed:\n{done.stdout}{done.stderr}".strip())
    return done.stdout.strip()


def read_patches(folder: Path) -> dict[str, bytes]:
    """In the order in which they apply: fixes/, then hooks/."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.patch"))}


def download(distribution: str, name: str) -> Path:
    """The source archive of that name, from the cache or else through pip."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pymoe/downloads"
    if not (cache / name).exists():
        cache.mkdir(parents=True, exist_ok=True)
        flags = ["--no-deps", "--no-binary", distribution.split("==")[0]]
        flags += ["--no-build-isolation"] if importlib.util.find_spec("scikit_build_core") else []
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            run(sys.executable, "-m", "pip", "download", *flags, distribution, cwd=Path(scratch))
            shutil.move(Path(scratch, name), cache / name)
    return cache / name


def unpack(archive: Path, inside: str, tree: Path) -> None:
    strip = f"--strip-components={inside.count('/') + 1}"
    run("tar", "-xmf", archive, "--no-same-owner", strip, inside, cwd=tree)
    (tree / ".git").unlink(missing_ok=True)  # left over from being a submodule


class Fork:
    def __init__(self, root: Path, source: str | None = None) -> None:
        """`source` is a llama.cpp checkout that has the pinned commit, or the pinned archive."""
        if not (root / "vendor/pin.json").exists():
            raise ForkError(f"{root} is not a pymoe checkout")
        self.root = root.resolve()
        self.tree = self.root / "vendor/llama.cpp"
        self.patches = self.root / "patches"
        self.stamp = self.tree / ".git/pymoe-stamp"
        self.pin = json.loads((root / "vendor/pin.json").read_text())
        self.source = source or os.environ.get("PYMOE_LLAMA_SOURCE")

    def prepare(self) -> str:
        stamp = self.read_stamp()
        if stamp.get("inputs") == self.hash_inputs():
            return "the fork is up to date"
        if self.tree.exists() and (not stamp or self.is_dirty() or self.head() != stamp["head"]):
            raise ForkError(f"{self.tree} has edits that were not exported: export them, or move the folder away")
        with tempfile.TemporaryDirectory(dir=self.tree.parent, prefix=".llama.cpp") as scratch:
            fresh = self.build_repository(Path(scratch))
            if self.tree.exists():  # git leaves unchanged files alone, and so spares a full rebuild
                run("git", "fetch", "--force", "--tags", fresh, "HEAD", cwd=self.tree)
                run("git", "reset", "--hard", run("git", "rev-parse", "HEAD", cwd=fresh), cwd=self.tree)
            else:
                fresh.rename(self.tree)
        self.write_stamp()
        return f"prepared {self.tree}"

    def export(self) -> str:
        exported = self.format_patches()
        known = self.read_stamp().get("patches")
        if known not in (None, self.hash_patches()) and exported != read_patches(self.patches):
            raise ForkError("patches/ has changed since the fork was prepared, and exporting would undo that")
        for name in read_patches(self.patches):
            (self.patches / name).unlink()
        for name, content in exported.items():
            (self.patches / name).parent.mkdir(exist_ok=True)
            (self.patches / name).write_bytes(content)
        self.write_stamp()
        return f"exported {len(exported)} patches"

    def check(self) -> str:
        if self.format_patches() != read_patches(self.patches):
            raise ForkError("patches/ and vendor/llama.cpp differ: run pymoe fork export, or prepare")
        return "patches/ matches the fork"

    def format_patches(self) -> dict[str, bytes]:
        if not (self.tree / ".git").is_dir():
            raise ForkError("there is no fork yet: run pymoe fork prepare")
        if self.is_dirty():
            raise ForkError(f"{self.tree} has uncommitted edits: commit them there, then export")
        subjects = run("git", "log", "--format=%s", f"{UPSTREAM_TAG}..", cwd=self.tree).splitlines()
        hooks = sum(subject.startswith(HOOK_SUBJECT) for subject in subjects)
        if not all(subject.startswith(HOOK_SUBJECT) for subject in subjects[:hooks]):
            raise ForkError(f"a fix comes after a hook: move it before the commits that begin with '{HOOK_SUBJECT}'")
        flags = ["--zero-commit", "--no-signature", "--no-numbered", "--full-index"]
        with tempfile.TemporaryDirectory() as scratch:
            for folder, commits in (("fixes", f"{UPSTREAM_TAG}..HEAD~{hooks}"), ("hooks", f"HEAD~{hooks}..HEAD")):
                run("git", "format-patch", *flags, "-o", Path(scratch, folder), commits, cwd=self.tree)
            return read_patches(Path(scratch))

    def build_repository(self, scratch: Path) -> Path:
        tree = scratch / "tree"
        tree.mkdir()
        if self.source and Path(self.source).is_dir():
            run("git", "archive", "-o", scratch / "upstream.tar", self.pin["commit"], cwd=Path(self.source))
            run("tar", "-xmf", scratch / "upstream.tar", cwd=tree)
        else:
            unpack(self.fetch_archive(), f"{self.pin['archive'].removesuffix('.tar.gz')}/{self.pin['folder']}", tree)
        run("git", "init", "-q", cwd=tree)
        run("git", "add", "-Af", cwd=tree)
        run("git", "commit", "-qm", self.pin["commit"], "--author", "llama.cpp <>", cwd=tree)
        run("git", "tag", UPSTREAM_TAG, cwd=tree)
        if patches := read_patches(self.patches):
            run("git", "am", "-3", *(self.patches / name for name in patches), cwd=tree)
        return tree

    def fetch_archive(self) -> Path:
        archive = (
            Path(self.source).resolve() if self.source else download(self.pin["distribution"], self.pin["archive"])
        )
        if not archive.is_file() or hashlib.sha256(archive.read_bytes()).hexdigest() != self.pin["sha256"]:
            raise ForkError(f"{archive} is missing, or does not have the pinned SHA-256")
        return archive

    def head(self) -> str:
        return run("git", "rev-parse", "HEAD", cwd=self.tree)

    def is_dirty(self) -> bool:
        return bool(run("git", "status", "--porcelain", cwd=self.tree))

    def hash_patches(self) -> str:
        return hashlib.sha256(repr(read_patches(self.patches)).encode()).hexdigest()

    def hash_inputs(self) -> str:
        return f"{self.pin['sha256']} {self.hash_patches()}"

    def read_stamp(self) -> dict[str, str]:
        return json.loads(self.stamp.read_text()) if self.stamp.exists() else {}

    def write_stamp(self) -> None:
        stamp = {"inputs": self.hash_inputs(), "patches": self.hash_patches(), "head": self.head()}
        self.stamp.write_text(json.dumps(stamp))


if __name__ == "__main__":
    try:
        print(Fork(Path(__file__).parents[2]).prepare())
    except ForkError as failure:
        sys.exit(str(failure))
