"""A real gRPC server, whose messages are plain bytes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc


@contextmanager
def grpc_origin(pki, host="api.test"):
    """The service `t.T`. The server has a `port`, and `messages` holds what its methods received."""

    def echo(request, context):
        server.messages.append(request)
        context.set_trailing_metadata([("x-size", str(len(request)))])
        return request

    def reveal(request, context):
        credential = dict(context.invocation_metadata())["authorization"]
        server.messages.append(credential.encode())
        context.set_trailing_metadata([("x-seen", credential)])
        return credential.encode()

    def fail(request, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "nothing here")

    def chat(requests, context):
        return (each.upper() for each in requests)

    unary = {"Echo": echo, "Reveal": reveal, "Fail": fail}
    methods = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in unary.items()}
    methods["Chat"] = grpc.stream_stream_rpc_method_handler(chat)
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("t.T", methods)])
    pem = pki.issue(host).read_bytes()
    server.port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))
    server.messages = []
    server.start()
    try:
        yield server
    finally:
        server.stop(0).wait()
