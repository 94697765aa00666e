"""Ordinary uses of Python's clients. Each runs in a process of its own, and knows nothing of keyhatch.

python sdks.py CLIENT HOST
"""

import asyncio
import sys


def use_requests(host):
    import requests

    print(requests.get(f"https://{host}/hello").text)


def use_httpx(host):
    import httpx

    print(httpx.get(f"https://{host}/hello").text)


def use_urllib(host):
    import urllib.request

    print(urllib.request.urlopen(f"https://{host}/hello").read().decode())


async def use_aiohttp(host):
    import aiohttp

    async with aiohttp.ClientSession(trust_env=True) as session:
        print(await (await session.get(f"https://{host}/hello")).text())


def use_boto3(host):
    import boto3

    s3 = boto3.client("s3", "us-east-1", endpoint_url=f"https://{host}")
    s3.put_object(Bucket="reports", Key="today", Body=b"hello " * 400_000)
    body = s3.get_object(Bucket="reports", Key="today")["Body"].read()
    print("hello" if body == b"hello " * 400_000 else "damaged")


def use_openai(host):
    import openai

    stream = openai.OpenAI(base_url=f"https://{host}/v1").chat.completions.create(
        model="small", messages=[{"role": "user", "content": "Hi"}], stream=True
    )
    print("".join(chunk.choices[0].delta.content for chunk in stream))


def use_anthropic(host):
    import anthropic

    stream = anthropic.Anthropic(base_url=f"https://{host}").messages.create(
        model="small", max_tokens=9, messages=[{"role": "user", "content": "Hi"}], stream=True
    )
    print("".join(event.delta.text for event in stream))


def use_grpcio(host):
    import grpc

    with grpc.secure_channel(f"{host}:443", grpc.ssl_channel_credentials()) as channel:
        reply, call = channel.unary_unary("/test.Echo/One").with_call(b"he", timeout=60)
        replies = channel.stream_stream("/test.Echo/Many")(iter([b"l", b"l"]), timeout=60)
        print(b"".join([reply, *replies]).decode() + dict(call.trailing_metadata())["last-letter"])


def use_websockets(host):
    from websockets.exceptions import InvalidStatus
    from websockets.sync.client import connect

    try:
        with connect(f"wss://{host}/echo", open_timeout=60) as socket:
            socket.send("hello")
            print(socket.recv())
    except InvalidStatus as error:
        sys.exit(f"{error}: {error.response.body.decode()}")


async def use_mcp(host):
    from mcp import Client, MCPError

    async with Client(f"https://{host}/mcp") as client:
        for tool in ("wipe", "greet"):  # the session must outlive the refusal
            try:
                print((await client.call_tool(tool)).content[0].text)
            except MCPError as error:
                print(error)


if __name__ == "__main__":
    if coroutine := globals()[f"use_{sys.argv[1]}"](sys.argv[2]):
        asyncio.run(coroutine)
