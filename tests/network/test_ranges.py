"""The plain client for ranges, and the answers that it must leave to fsspec."""

import asyncio
import ssl
import subprocess

import numpy as np
import pytest
import services
from helpers import convert, noise, npy

import chunkify
from chunkify.network import connection, ranges

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("s3fs")

PLAIN = b"HTTP/1.1 206 Partial Content\r\nCONTENT-RANGE:  bytes 2-4/9\r\nContent-Length: 3\r\n"


def answer_with(*parts, times=1, tls=None):
    """What the client makes of an answer that comes in these parts, and its connections."""
    lines = []

    async def serve(reader, writer):
        lines.append(writer)
        for _ in range(times):
            await reader.readuntil(b"\r\n\r\n")
            for part in parts:
                writer.write(part)
                await asyncio.sleep(0.001)

    async def main():
        server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
        url = f"http{'s' if tls else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}/a"
        client = ranges.RangeClient(4, silence=5)
        return [bytes(await client.read(url, 2, 5)) for _ in range(times)], len(lines)

    return asyncio.run(main())


def test_an_answer_may_come_a_byte_at_a_time_and_its_connection_is_used_again():
    parts = [bytes([byte]) for byte in PLAIN + b"\r\nabc"]
    assert answer_with(*parts, times=2) == ([b"abc"] * 2, 1)
    assert answer_with(PLAIN + b"Connection: close\r\n\r\nabc", times=2) == ([b"abc"] * 2, 2)


@pytest.mark.parametrize(
    "answer",
    [
        PLAIN.replace(b"206", b"200") + b"\r\nabc",
        PLAIN.replace(b"2-4", b"0-2") + b"\r\nabc",
        PLAIN.replace(b"2-4", b"2-45") + b"\r\nabc",
        PLAIN.replace(b"h: 3", b"h: 30") + b"\r\nabc",
        PLAIN + b"Transfer-Encoding: chunked\r\n\r\n3\r\n",
        PLAIN + b"Content-Encoding: gzip\r\n\r\nabc",
        PLAIN + b"\r\nabcd",
        PLAIN + b"Cookie: " + b"a" * 9999,
    ],
    ids=range(8),
)
def test_any_other_answer_is_not_taken_for_the_range(answer):
    with pytest.raises(ranges.UnusualAnswerError):
        answer_with(answer)


def test_https_needs_a_trusted_certificate(monkeypatch):
    names = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    files = "-keyout", "key.pem", "-out", "certificate.pem"
    command = [services.program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    subprocess.run([*command, *names, *files], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain("certificate.pem", "key.pem")
    monkeypatch.setattr(ranges, "_tls", ranges._tls.__wrapped__)
    with pytest.raises(ssl.SSLCertVerificationError):
        answer_with(PLAIN + b"\r\nabc", tls=tls)
    monkeypatch.setenv("SSL_CERT_FILE", "certificate.pem")
    assert answer_with(PLAIN, b"\r\na", b"bc", times=2, tls=tls) == ([b"abc"] * 2, 1)


def agents_of_reading(remote, name="a"):
    array = noise(64, 64)
    agents = set()
    convert(npy(f"{name}.npy", array), remote.output)
    field = chunkify.open(remote.url)[name]["image"]
    fault = remote.proxy.fault

    def note(request):
        if request.headers["Range"]:
            agents.add(request.headers["User-Agent"] == "chunkify")
        return fault(request)

    remote.proxy.fault = note
    for _ in range(connection._MOST_MISSES):
        agents.clear()
        np.testing.assert_array_equal(field[0], array)
    return agents


def test_ranges_are_read_directly(remote):
    assert agents_of_reading(remote) == {True}


def test_a_server_that_wants_more_is_left_to_fsspec(remote):
    remote.proxy.fault = lambda request: (
        403 if request.headers["User-Agent"] == "chunkify" else None
    )
    assert agents_of_reading(remote) == {False}


def test_the_users_own_headers_go_with_every_request(http, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"headers": {"Key": "1"}}})
    keys = set()
    http.proxy.fault = lambda request: keys.add(request.headers["Key"])
    assert (agents_of_reading(http), keys) == ({False}, {"1"})


def test_an_expired_signature_is_renewed(s3):
    agents_of_reading(s3)
    field = chunkify.open(s3.url)["a"]["image"]
    field[0, 0, 0]
    s3.proxy.fail(403, times=1)
    np.testing.assert_array_equal(field[0], noise(64, 64))
    assert agents_of_reading(s3) == {True}
