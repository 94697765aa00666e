"""Small stand-ins for the services that the clients were made for. Each says "hello" in its own way."""

import base64
import io
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import uvicorn
from mcp.server import MCPServer
from websockets.sync.server import serve

from tests.harness.origin import Answer
from tests.harness.programs import eventually, free_port

PIECES = ("hel", "lo")


def greeting(request):
    return Answer(b"hello")


def github(request):
    return Answer.json({"description": "hello"})


def openai(request):
    chunks = [{"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in PIECES]
    return _events([*(f"data: {json.dumps(chunk)}" for chunk in chunks), "data: [DONE]"])


def anthropic(request):
    kind = "content_block_delta"
    deltas = [{"type": kind, "index": 0, "delta": {"type": "text_delta", "text": piece}} for piece in PIECES]
    return _events([f"event: {kind}\ndata: {json.dumps(delta)}" for delta in deltas])


def _events(events):
    chunks = [f"{event}\n\n".encode() for event in events]
    return Answer(chunks, headers={"Content-Type": "text/event-stream"})


class Bucket:
    """Takes an upload in `aws-chunked` encoding only if its trailing checksum holds."""

    def __init__(self):
        self.objects = {}

    def __call__(self, request):
        if request.method == "GET":
            return Answer(self.objects[request.path])
        body, data = io.BytesIO(request.body), b""
        while size := int(body.readline(), 16):
            data += body.read(size)
            body.readline()
        checksum = base64.b64encode(zlib.crc32(data).to_bytes(4))
        if body.readline().strip() != b"x-amz-checksum-crc32:" + checksum:
            return Answer(b"<Error><Code>BadDigest</Code></Error>", 400)
        self.objects[request.path] = data
        return Answer(b"")


@contextmanager
def grpc_echo(pki, host):
    def one(message, context):
        context.set_trailing_metadata([("last-letter", "o")])
        return message

    methods = {
        "One": grpc.unary_unary_rpc_method_handler(one),
        "Many": grpc.stream_stream_rpc_method_handler(lambda messages, context: messages),
    }
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("test.Echo", methods)])
    pem = pki.issue(host).read_bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))
    server.start()
    try:
        yield port
    finally:
        server.stop(0).wait()


@contextmanager
def websocket_echo(pki, host):
    def echo(socket):
        for message in socket:
            socket.send(message)

    with serve(echo, "127.0.0.1", 0, ssl=pki.server_context(host)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1]


@contextmanager
def mcp_tools(pki, host, called):
    tools = MCPServer("test")

    @tools.tool()
    def greet() -> str:
        called.append("greet")
        return "hello"

    @tools.tool()
    def wipe() -> str:
        called.append("wipe")
        return "wiped"

    port = free_port()
    app = tools.streamable_http_app(host=host)
    server = uvicorn.Server(uvicorn.Config(app, port=port, ssl_certfile=pki.issue(host), log_config=None))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        eventually(lambda: server.started)
        yield port
    finally:
        server.should_exit = True
        thread.join(10)
