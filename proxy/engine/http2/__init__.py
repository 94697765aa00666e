"""HTTP/2 towards clients and origins, on mitmproxy's layers.

Left to themselves, the layers grant the peer all the window there is and buffer what follows. Here window is
handed back only when a pump has taken the bytes, so each stream slows its own sender and no other.
"""

from keyhatch.proxy.engine.http2.client import ClientHttp2
from keyhatch.proxy.engine.http2.origin import OriginHttp2

__all__ = ["ClientHttp2", "OriginHttp2"]
