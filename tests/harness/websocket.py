"""A WebSocket origin."""

from websockets.extensions.permessage_deflate import enable_server_permessage_deflate
from websockets.frames import Opcode
from websockets.http11 import Request
from websockets.server import ServerProtocol

from tests.harness.wire import ScriptedOrigin


class EchoOrigin(ScriptedOrigin):
    """Sends each message back, after `greet(request)` if that is given. It would agree to compression."""

    def __init__(self, greet=None):
        super().__init__(self._serve)
        self.greet = greet
        self.requests, self.messages, self.closes = [], [], []

    def _serve(self, wire):
        protocol = ServerProtocol(extensions=enable_server_permessage_deflate(None), max_size=None)
        while not protocol.close_rcvd and (data := wire.some()):
            protocol.receive_data(data)
            for event in protocol.events_received():
                self._answer(protocol, event)
            wire.send(*protocol.data_to_send())
        close = protocol.close_rcvd
        self.closes.append((close.code, close.reason) if close else (1006, ""))

    def _answer(self, protocol, event):
        if isinstance(event, Request):
            self.requests.append(event)
            protocol.send_response(protocol.accept(event))
            if self.greet:
                protocol.send_text(self.greet(event).encode())
        elif event.opcode is Opcode.TEXT:
            self.messages.append(bytes(event.data).decode())
            protocol.send_text(event.data)
        elif event.opcode is Opcode.BINARY:
            self.messages.append(bytes(event.data))
            protocol.send_binary(event.data)
