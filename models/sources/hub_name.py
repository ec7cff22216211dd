"""How `model=` names a repository on Hugging Face, and a revision, a path or a tag in it."""

import hashlib
import re
from typing import NamedTuple
from urllib.parse import unquote

from models.errors import UserError
from models.sources.names import quant_of

_NAME = r"\w[\w.+-]*"
_REVISION = r"refs/(?:pr|heads|tags|convert)/[\w.-]+|\w[\w.%+-]*"
_SPEC = re.compile(
    rf"hf:(?://(?:models/(?=[^/]+/[^/]))?)?(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>{_REVISION}))?"
    rf"(?:/(?P<path>[^:@]*))?(?::(?P<tag>\w[^:@]*))?(?:@(?P<late_revision>{_REVISION}))?",
    re.ASCII,
)


class HubName(NamedTuple):
    repo: str
    revision: str | None = None  # a branch, a git tag or a commit
    path: str | None = None  # of a file or a folder
    tag: str | None = None

    @classmethod
    def parse(cls, spec: str) -> "HubName":
        match = _SPEC.fullmatch(spec)
        if (
            not match
            or "--" in match["repo"]
            or ".." in unquote(spec)
            or (match["revision"] and match["late_revision"])
            or not _is_path(match["path"])
        ):
            raise UserError(
                f"model={spec} does not name a repository. Write hf:org/repo, hf:org/repo:QUANT, "
                "hf:org/repo/file.gguf or hf:org/repo/folder/, with @REVISION after the repository if you want one."
            )
        revision = match["revision"] or match["late_revision"]
        return cls(
            match["repo"], revision and unquote(revision), (match["path"] or "").strip("/") or None, match["tag"]
        )

    @property
    def request(self) -> str:
        """A file name for the cache's record of it."""
        if self.revision or self.path or not re.fullmatch(r"[\w.-]{,200}", self.tag or ""):
            return hashlib.sha256(ascii(tuple(self)).encode()).hexdigest()[:32]
        return self.tag.upper() if self.tag else "default"

    @property
    def place(self) -> str:
        """The repository and revision, for messages."""
        return f"hf:{self.repo}" + (f"@{self.revision}" if self.revision else "")


def _is_path(path: str | None) -> bool:
    """Whether it looks like a file or a folder. If not, hf:a/b/c is a slip, such as hf:huggingface.co/org/repo."""
    return not path or path.lower().endswith((".gguf", "/")) or quant_of(path) is not None
