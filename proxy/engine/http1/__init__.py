"""HTTP/1 towards clients and origins, on mitmproxy's layers."""

from keyhatch.proxy.engine.http1.client import ClientHttp1
from keyhatch.proxy.engine.http1.origin import OriginHttp1

__all__ = ["ClientHttp1", "OriginHttp1"]
