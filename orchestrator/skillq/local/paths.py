"""The locations of a local stack's state files and sockets."""

import hashlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from skillq.errors import SkillqError


@dataclass(frozen=True)
class LocalPaths:
    project_directory: Path
    state_directory: Path

    @classmethod
    def for_project(cls, project_directory: Path) -> "LocalPaths":
        """Return the paths of the project's default stack, whose state is in `.skillq`."""
        return cls(project_directory=project_directory, state_directory=project_directory / ".skillq")

    @property
    def log_file(self) -> Path:
        return self.state_directory / "log"

    @property
    def lock_file(self) -> Path:
        return self.state_directory / "lock"

    @property
    def socket_directory(self) -> Path:
        """A directory in /tmp, because the path of a Unix socket cannot exceed 107 bytes."""
        return Path(f"/tmp/skillq-{os.geteuid()}-{hashlib.sha256(bytes(self.state_directory)).hexdigest()[:16]}")

    @property
    def control_socket(self) -> str:
        return f"{self.socket_directory}/control"

    @property
    def redis_socket(self) -> str:
        return f"{self.socket_directory}/redis"

    @property
    def redis_url(self) -> str:
        return f"unix://{self.redis_socket}"

    def check_socket_directory(self) -> None:
        """Raise ACCESS_DENIED unless the socket directory is private to this user, because anyone can create it.

        Raises FileNotFoundError if it does not exist.
        """
        status = self.socket_directory.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
            message = f"{self.socket_directory} is not a directory that only this user can access. Remove it."
            raise SkillqError("ACCESS_DENIED", message)
