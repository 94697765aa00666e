"""Package registries with one package each, as handlers for an `Origin`."""

import base64
import gzip
import hashlib
import io
import json
import tarfile
import zipfile
from urllib.parse import unquote

from tests.harness.origin import Answer

NOT_FOUND = Answer(b"not found", 404)
WHEEL = "widget-1.0-py3-none-any.whl"


def python_index(files=""):
    """Serves `widget` under /simple/. `files` is the URL of another host that its downloads redirect to."""
    wheel = _zip(
        {
            "widget.py": "NAME = 'widget'\n",
            "widget-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: widget\nVersion: 1.0\n",
            "widget-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "widget-1.0.dist-info/RECORD": "",
        }
    )
    page = (
        f'<!DOCTYPE html><a href="/packages/{WHEEL}#sha256={hashlib.sha256(wheel).hexdigest()}">{WHEEL}</a>'
    )

    def handle(request):
        if request.path == "/simple/widget/":
            return Answer(page.encode(), headers={"Content-Type": "text/html"})
        if request.path != f"/packages/{WHEEL}":
            return NOT_FOUND
        if files and request.headers["Host"] not in files:
            return Answer(b"", 302, {"Location": files + request.path})
        return Answer(wheel)

    return handle


def npm_registry(request):
    """Serves `@acme/widget`, whose module exports "widget", and answers audits."""
    manifest = {"name": "@acme/widget", "version": "1.0.0"}
    tarball = _tar(
        {"package/package.json": json.dumps(manifest), "package/index.js": "module.exports = 'widget'"}
    )
    path = "/@acme/widget/-/widget-1.0.0.tgz"
    if request.path == path:
        return Answer(tarball)
    if request.path.startswith("/-/npm/v1/security/"):
        return Answer.json({})
    if unquote(request.path) != "/@acme/widget":
        return NOT_FOUND
    dist = {
        "tarball": f"https://{request.headers['Host']}{path}",
        "integrity": "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode(),
    }
    versions = {"1.0.0": manifest | {"dist": dist}}
    return Answer.json({"name": "@acme/widget", "dist-tags": {"latest": "1.0.0"}, "versions": versions})


def _zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return buffer.getvalue()


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return gzip.compress(buffer.getvalue(), mtime=0)
