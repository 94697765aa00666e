"""mitmproxy's protocol layers, driven so that they fail closed.

mitmproxy is a debugging tool: its flows and hooks forward when in doubt, and buffer without limit. So only
its sans-IO layers for TLS, HTTP/1 and HTTP/2 are used, and from the socket up the engine is:

    Channel      one socket, in clear or in TLS
    Connection   HTTP/1 or HTTP/2 on a channel, towards a client or an origin
    Stream       one message out, and an Inbox with one message in
    Exchange     a client's stream as the gate sees it; `forward` pumps it into an origin's stream and back
    Session      all that belongs to one client's socket: its exchanges, their tasks, its origins

No code path joins two streams but `Exchange.forward` and `Tunnel.splice`, and only the gate calls those.
Bytes are pulled: a pump reads its next piece when the last has drained, and a full inbox stops its sender.
"""

from keyhatch.proxy.engine.listener import Listener, serve

__all__ = ["Listener", "serve"]
