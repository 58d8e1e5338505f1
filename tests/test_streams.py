"""Videos over HTTP and RTSP, from servers on the loopback interface, and the videos that we write, in a browser."""

import shutil
import socketserver
import struct
import threading
import time
from contextlib import suppress
from io import BytesIO

import av
import numpy as np
import pytest

from lineae import LineaeError
from lineae.io.sources import expand, read_frames
from lineae.io.video_writer import VideoWriter

COUNT, PACKET = 120, 7 * 188


@pytest.fixture(scope="module")
def transport_stream():
    """Twelve seconds, in which each frame's grey level is twice its number."""
    with av.open(content := BytesIO(), "w", "mpegts") as file:
        stream = file.add_stream("libx264", 10, {"tune": "zerolatency"}, width=64, height=48)
        for number in range(COUNT):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 2 * number, np.uint8))))
        file.mux(stream.encode())
    return content.getvalue()


@pytest.fixture(scope="module")
def server(transport_stream):
    pieces = [transport_stream[start : start + PACKET] for start in range(0, len(transport_stream), PACKET)]

    class Handler(socketserver.StreamRequestHandler):
        def reply(self, protocol, headers, body=b""):
            self.wfile.write("\r\n".join([f"{protocol} 200 OK", *headers, "", ""]).encode() + body)

        def play(self, packets):
            for packet in packets:
                self.wfile.write(packet)
                time.sleep(1 / len(pieces))

        def handle(self):
            with suppress(ConnectionError):
                while request := [row.decode().strip() for row in iter(self.row, b"")]:
                    method, path, _ = request[0].split()
                    if method == "GET" and "live" in path:
                        self.reply("HTTP/1.0", [])
                        return self.play(pieces)
                    if method == "GET":
                        return self.reply("HTTP/1.0", [f"Content-Length: {len(transport_stream)}"], transport_stream)
                    body = b"v=0\r\nm=video 0 RTP/AVP 33\r\n" * (method == "DESCRIBE")
                    headers = [row for row in request if row.startswith(("CSeq", "Transport"))]
                    self.reply("RTSP/1.0", [*headers, "Session: 1", f"Content-Length: {len(body)}"], body)
                    if method == "PLAY":  # RTP packets, interleaved as in RFC 2326
                        heads = (
                            struct.pack("!cBHBBHII", b"$", 0, 12 + len(p), 128, 33, n, n, 1)
                            for n, p in enumerate(pieces)
                        )
                        return self.play(map(bytes.__add__, heads, pieces))

        def row(self):
            return self.rfile.readline().strip()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{running.server_address[1]}"
        running.shutdown()


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def slowly(address):
    frames, errors = [], []
    for frame in read_frames(expand(address), errors.append):
        frames.append(frame)
        time.sleep(0.02)
    return frames, errors


def test_a_file_on_a_server_gives_every_frame(server):
    frames, errors = slowly(f"http://{server}/clip.ts")
    assert not errors and [frame.time for frame in frames] == pytest.approx(np.arange(COUNT) / 10)


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_a_live_source_drops_stale_frames_and_says_when_it_ends(scheme, server):
    frames, (error,) = slowly(f"{scheme}://user:secret@{server}/live")
    assert 0 < len(frames) < COUNT / 2 and frames[-1].rgb.mean() > 2 * (COUNT - 8)
    assert isinstance(error, LineaeError) and "broke off" in str(error)
    assert "secret" not in f"{error} {frames[0].source} {frames[0].source!r}"


def test_a_written_video_plays_in_chromium(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    writer = VideoWriter(tmp_path / "a.mp4", 10)
    for seconds in (0, 0.1, 0.9):
        writer.write(np.full((95, 127, 3), 200, np.uint8), seconds)
    writer.close()
    (page_file := tmp_path / "a.html").write_text("<video src=a.mp4 muted autoplay></video>")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(page_file.as_uri())
        page.wait_for_function("document.querySelector('video').ended")
        assert page.locator("video").evaluate("video => [video.videoWidth, video.duration]") == [128, 1]
