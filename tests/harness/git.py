"""Real git on both ends: `git http-backend` as a handler for an `Origin`, and the client."""

import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from tests.harness.origin import Answer
from tests.harness.programs import clean_environment, need

_IDENTITY = ("-c", "user.name=Test", "-c", "user.email=test@example.test", "-c", "init.defaultBranch=main")


def git(*arguments, cwd, env=None, check=True):
    env = (env or clean_environment()) | {"GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0"}
    command = [need("git"), *_IDENTITY, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 or not check, done.stderr
    return done


def commit(folder, name, content):
    (folder / name).write_bytes(content)
    git("add", name, cwd=folder)
    git("commit", "-m", f"Change {name}", cwd=folder)
    return git("rev-parse", "HEAD", cwd=folder).stdout.strip()


class GitServer:
    """Serves each repository that `create` made at /NAME.git, and accepts every push."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def create(self, name):
        """A repository whose `main` holds a README."""
        seed = self.folder / "seeds" / name
        seed.mkdir(parents=True)
        git("init", cwd=seed)
        commit(seed, "README", b"hello\n")
        git("clone", "--bare", seed, f"{name}.git", cwd=self.folder)

    def refs(self, name):
        lines = git("show-ref", cwd=self.folder / f"{name}.git").stdout.splitlines()
        return {ref: target for target, ref in map(str.split, lines)}

    def __call__(self, request):
        variables = clean_environment(
            GIT_PROJECT_ROOT=str(self.folder),
            GIT_HTTP_EXPORT_ALL="1",
            REMOTE_USER="test",
            REQUEST_METHOD=request.method,
            PATH_INFO=request.path,
            QUERY_STRING=urlsplit(request.target).query,
            CONTENT_TYPE=request.headers.get("Content-Type", ""),
            HTTP_CONTENT_ENCODING=request.headers.get("Content-Encoding", ""),
            HTTP_GIT_PROTOCOL=request.headers.get("Git-Protocol", ""),
        )
        done = subprocess.run(
            [need("git"), "http-backend"], input=request.body, env=variables, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return Answer(body, int(headers.pop("Status", "200")[:3]), headers)
