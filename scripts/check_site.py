"""Check the built site: its links, its search, and that no page is wider than a phone. This needs Chromium."""

import re
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from playwright.sync_api import Page, expect, sync_playwright

PHONE = 390
SEARCHES = {
    "fine tune": "manual/3_train.html",
    "custom dataset": "manual/2_data.html",
    "deploy onnx": "manual/4_deploy.html",
}
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
# Every page has the same styles, so one page can lay out the content of all, which is far quicker than opening each.
WIDTH_WITH = """async (address) => {
    const page = new DOMParser().parseFromString(await (await fetch(address)).text(), "text/html");
    for (const image of page.querySelectorAll("main img")) image.src = new URL(image.getAttribute("src"), address);
    document.querySelector("main").innerHTML = page.querySelector("main").innerHTML;
    for (const folded of document.querySelectorAll("main details")) folded.open = true;
    await Promise.allSettled([...document.querySelectorAll("main img")].map((image) => image.decode()));
    return document.documentElement.scrollWidth;
}"""


def broken_links(site: Path) -> Iterator[str]:
    for page in sorted(site.rglob("*.html")):
        for link in sorted(set(re.findall(r'<(?:a|img)\b[^>]*?\b(?:href|src)="([^"]+)"', page.read_text("utf-8")))):
            target = urlsplit(link)
            file = (site if target.path.startswith("/") else page.parent) / unquote(target.path).lstrip("/")
            if target.scheme or not target.path:
                continue
            if not file.exists() or (target.fragment and f'id="{target.fragment}"' not in file.read_text("utf-8")):
                yield f"{page}: the link to {link} is broken"


def wrong_searches(page: Page, address: str) -> Iterator[str]:
    for words, wanted in SEARCHES.items():
        page.goto(f"{address}/index.html")
        page.locator("#quarto-search input").fill(words)
        best = page.locator(".search-result-link").first
        try:
            expect(best).to_have_attribute("href", re.compile(re.escape(wanted)), timeout=30_000)
        except AssertionError:
            yield f"a search for {words!r} does not find {wanted} first"


def wide_pages(page: Page, address: str, site: Path) -> Iterator[str]:
    page.set_viewport_size({"width": PHONE, "height": 800})
    page.goto(f"{address}/index.html")
    for file in sorted(site.rglob("*.html")):
        if (width := page.evaluate(WIDTH_WITH, f"{address}/{file.relative_to(site).as_posix()}")) > PHONE:
            yield f"{file}: is {width} px wide on a screen of {PHONE}"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def browsing(site: Path) -> Iterator[tuple[Page, str]]:
    """A browser's page, and the loopback address at which the site is served. Any other request is dropped."""
    if not (chromium := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        raise SystemExit(f"the site is in {site}, but checking it needs Chromium")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=site))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        yield page, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


if __name__ == "__main__":
    site = Path(sys.argv[1])
    with browsing(site) as (page, address):
        faults = [*broken_links(site), *wrong_searches(page, address), *wide_pages(page, address, site)]
    print(*faults, f"{len(list(site.rglob('*.html')))} pages, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults))
