"""A repository's newest revision and its files.

HfApi is not used: its listings have no time limit, and send the token to whichever host a next page names.
"""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import PurePath
from urllib.parse import quote, urljoin

from huggingface_hub import utils

from pymoe.errors import Error
from pymoe.models.hub import client
from pymoe.terminal.display import printable


@dataclass(frozen=True)
class File:
    repo: str
    commit: str
    name: str
    size: int
    oid: str  # a large file's is its SHA-256

    @property
    def url(self) -> str:
        return f"{client.endpoint()}/{self.repo}/resolve/{self.commit}/{quote(self.name)}"


def head_commit(repo: str) -> str:
    api = f"{client.endpoint()}/api/models/{repo}"
    try:
        with client.get(repo, f"{api}/refs") as reply:
            branches = {branch["name"]: branch["targetCommit"] for branch in json.loads(reply.read())["branches"]}
        return branches.get("main") or next(iter(branches.values()), "")
    except (utils.httpx.HTTPStatusError, ValueError, LookupError, TypeError):  # mirrors lack it each in their own way
        with client.get(repo, f"{api}/revision/main") as reply:
            commit = json.loads(reply.read())["sha"]
    logging.getLogger("pymoe").warning("pymoe: %s lists no branches, so main is used", client.host_name())
    return commit


def list_files(repo: str) -> dict[str, File]:
    """The GGUF files of the newest revision, in the hub's order."""
    files = {}
    with client.reaching(repo):
        commit = head_commit(repo)
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            raise Error(f"{repo} has no revision to download")
        url = f"{client.endpoint()}/api/models/{repo}/tree/{commit}?recursive=true"
        while url:
            with client.get(repo, url) as reply:
                for entry in json.loads(reply.read()):
                    if entry["type"] == "file" and (name := entry["path"]).endswith(".gguf"):
                        files[name] = File(repo, commit, name, entry["size"], (entry.get("lfs") or entry)["oid"])
            url = urljoin(url, reply.links["next"]["url"]) if "next" in reply.links else ""
    for name in files:
        if PurePath(name).anchor or ".." in PurePath(name).parts or "\n" in name:
            raise Error(f"{repo} lists a file outside itself: {printable(name)}")
    return files
