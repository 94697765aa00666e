"""One exchange, screened in both directions."""

from dataclasses import replace
from functools import partial

from keyhatch.addons.redaction import heads
from keyhatch.addons.redaction.accounts import Unwanted, parameter_names
from keyhatch.addons.redaction.bodies import MOST_KEPT, Body, Plain
from keyhatch.addons.redaction.content import Content, accept_only_decodable
from keyhatch.addons.redaction.judge import Judge, unscannable
from keyhatch.addons.redaction.ranges import Range, widen
from keyhatch.addons.redaction.terms import Terms
from keyhatch.addons.scanner.decoders import Undecodable
from keyhatch.addons.scanner.stream import Scanner
from keyhatch.addons.scanner.tokens import Tokens, tokens_of
from keyhatch.addons.scanner.values import Values
from keyhatch.addons.wire import Exchange, Headers, RequestHead, ResponseHead, without
from keyhatch.config.patterns import Place

SMALL_BODY = 64 * 1024
_LENGTH = frozenset({b"content-length"})
_COOKIES = frozenset({b"set-cookie", b"set-cookie2"})


class Screen:
    """A `wire.Relay`. It also sees what its task learns later, such as this request's credential."""

    def __init__(self, terms: Terms, tokens: Tokens, values: Values) -> None:
        self._terms = terms
        self._values = values
        self._outbound = Scanner(tokens, values)
        self._inbound = Scanner(values)
        self._unwanted = Unwanted.under(terms)
        self._judge = Judge(terms)
        self.findings = self._judge.findings
        self._range: Range | None = None
        self._request = _Side("request")
        self._response = _Side("response")

    async def request_head(self, head: RequestHead, exchange: Exchange) -> RequestHead:
        """The head to send. A small body is scanned now, so that a refusal dials and mints nothing."""
        head = heads.mask_request(head, self._outbound, self._judge)
        if head.length != 0:
            head = await self._open_request(head, exchange)
        headers = self._unwanted.drop_headers(head.headers)
        if self._terms.scrubs:
            headers = accept_only_decodable(headers)
            if head.method == b"GET":
                headers, self._range = widen(headers)
        target = self._unwanted.drop_parameters(head.target)
        return (
            head
            if (target, headers) == (head.target, head.headers)
            else replace(head, target=target, headers=headers)
        )

    async def request_data(self, data: bytes) -> bytes:
        return await self._request.feed(data)

    async def request_end(self, trailers: Headers) -> tuple[bytes, Headers]:
        rest = await self._request.end()
        if trailers:
            trailers = heads.mask_fields(trailers, Place.TRAILER, self._outbound, self._judge)
        return rest, trailers and self._unwanted.drop_headers(trailers)

    async def response_head(self, head: ResponseHead) -> ResponseHead:
        if self._unwanted.cookies and (headers := without(head.headers, _COOKIES)) != head.headers:
            head = replace(head, headers=headers)
        if not self._terms.scrubs:
            return head
        if head.status >= 200 and head.status not in (204, 304) and self._terms.request.method != "HEAD":
            try:
                head = self._open_response(head)
            except Undecodable as cause:
                raise unscannable("response", cause) from None
        return heads.scrub_response(head, self._inbound, self._judge)

    async def response_data(self, data: bytes) -> bytes:
        return await self._response.feed(data) if self._terms.scrubs else data

    async def response_end(self, trailers: Headers) -> tuple[bytes, Headers]:
        rest = await self._response.end()
        if trailers and self._unwanted.cookies:
            trailers = without(trailers, _COOKIES)
        if trailers and self._terms.scrubs:
            trailers = heads.scrub_fields(trailers, Place.TRAILER, self._inbound, self._judge)
        return rest, trailers

    async def message(self, data: bytes, *, outbound: bool) -> bytes:
        if outbound:
            body = Plain(self._outbound, partial(self._judge.outbound, Place.MESSAGE), maskable=True)
        elif self._terms.scrubs:
            body = Plain(self._inbound, partial(self._judge.inbound, Place.MESSAGE), maskable=True)
        else:
            return data
        return await body.feed(data, last=True)

    async def _open_request(self, head: RequestHead, exchange: Exchange) -> RequestHead:
        content = Content.of(head.headers)
        scanner = self._outbound
        if content.has_lengths:
            scanner = Scanner(tokens_of(self._terms.patterns.regexes, after_lengths=True), self._values)
        # A registry checks an upload against the digest in its URL.
        maskable = not self._terms.signs and b"digest" not in parameter_names(head.target.partition(b"?")[2])
        small = head.length is not None and head.length <= (MOST_KEPT if content.codings else SMALL_BODY)
        try:
            body = content.open(
                scanner,
                partial(self._judge.outbound, Place.BODY),
                maskable=maskable,
                resizable=small or head.length is None,
                lenient=self._terms.allow.unscannable_ok,
            )
        except Undecodable as cause:
            raise unscannable("request", cause) from None
        self._request.open(body, head.length)
        if not small or not head.length:
            return head
        data, _ = await exchange.peek(head.length)
        length = await self._request.feed_ahead(data)
        if length == head.length:
            return head
        headers = (*without(head.headers, _LENGTH), (b"Content-Length", b"%d" % length))
        return replace(head, headers=headers, length=length)

    def _open_response(self, head: ResponseHead) -> ResponseHead:
        content = Content.of(head.headers)
        if content.length == 0:
            return head
        part = head.status == 206
        body = content.open(
            self._inbound,
            partial(self._judge.inbound, Place.BODY),
            maskable=True,
            resizable=not part,
            lenient=self._terms.allow.unscannable_ok,
        )
        if part and self._range:
            head, body = self._range.narrow(head, body)
        elif content.codings and not content.checksummed and not part:
            head = replace(head, headers=without(head.headers, _LENGTH))  # a mask would change it
        self._response.open(body, content.length)
        return head


class _Side:
    """The body of one direction. Until one is opened, any data is an error."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._body: Body | None = None
        self._left: int | None = None
        self._ahead: bytes | None = None

    def open(self, body: Body, length: int | None) -> None:
        self._body, self._left = body, length

    async def feed_ahead(self, data: bytes) -> int:
        """Scan all of it now, and send the result when the same bytes come by. Gives the result's length."""
        self._ahead = await self.feed(data) + await self.end()
        return len(self._ahead)

    async def feed(self, data: bytes) -> bytes:
        if self._ahead is not None:
            cleared, self._ahead = self._ahead, b""
            return cleared
        if self._left is not None:
            self._left -= len(data)
        return await self._scan(data, last=self._left == 0)

    async def end(self) -> bytes:
        return await self._scan(b"", last=True) if self._body else b""

    async def _scan(self, data: bytes, *, last: bool) -> bytes:
        if not (body := self._body):
            raise RuntimeError(f"the {self._name} has more of a body than its head said")
        if last:
            self._body = None
        try:
            return await body.feed(data, last=last)
        except Undecodable as cause:
            raise unscannable(self._name, cause) from None
