"""The widgets in a real JupyterLab, in headless Chromium. With LINEAE_STILLS set to a folder, it leaves screenshots."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import lineae
from lineae.core.files import read_json
from lineae.data.dataset import read_split

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
NAME = "<img src=x onerror=document.title='ran'>"
pytestmark = [
    pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs Chromium"),
    pytest.mark.xdist_group("lab"),
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A function from a cell's code to the page and the cell's output, and the folder that it runs in."""
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"ip": "127.0.0.1", "port": port, "IdentityProvider.token": token, "LabApp.expose_app_in_browser": True}
    settings |= {"LabApp.news_url": "", "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate"}
    settings |= {"LabApp.extension_manager": "readonly", "ServerApp.allow_root": True}
    words = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        *(f"--{key}={value}" for key, value in settings.items()),
    ]
    private = {name: str(folder / ".jupyter") for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")}
    server = subprocess.Popen(words, cwd=folder, env=os.environ | private, stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page(
                viewport={"width": 1180, "height": 1100}
            )
            page.set_default_timeout(180_000)
            expect.set_options(timeout=60_000)

            def run(code):
                name = f"{secrets.token_hex(4)}.ipynb"
                kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
                nbformat.write(
                    nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel), folder / name
                )
                page.goto(f"http://127.0.0.1:{port}/doc/tree/{name}?token={token}&reset")
                page.wait_for_function(
                    "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
                )
                page.evaluate("jupyterapp.shell.collapseLeft(); jupyterapp.commands.execute('notebook:run-all-cells')")
                page.locator(".lineae-canvas").first.wait_for()
                return page, page.locator(".jp-OutputArea-output").last

            yield run, folder
    finally:
        server.terminate()
        server.wait()


def still(output, name):
    if folder := os.environ.get("LINEAE_STILLS"):
        time.sleep(1.5)
        output.locator(".widget-vbox").first.screenshot(path=Path(folder) / f"{name}.jpg", quality=80)


def drag(page, canvas, start, end):
    """Between two points in the sample image's pixels."""
    frame = canvas.bounding_box()
    (x1, y1), (x2, y2) = np.array([start, end]) * frame["width"] / 640 + [frame["x"], frame["y"]]
    page.mouse.move(x1, y1)
    page.mouse.down()
    page.mouse.move(x2, y2, steps=4)
    page.mouse.up()


def test_annotating_with_mouse_and_keys(lab):
    run, folder = lab
    (folder / "photos").mkdir()
    shutil.copy(lineae.SAMPLE, folder / "photos/pagoda.jpg")
    code = f"from lineae.widgets import annotate\nannotate('photos', 'mine', classes=['roof', {NAME!r}])"
    page, output = run(code.replace(repr(NAME), "'shore'") if "LINEAE_STILLS" in os.environ else code)
    canvas = output.locator(".lineae-canvas")
    proposed = int(canvas.get_attribute("data-rows"))

    drag(page, canvas, (400, 100), (600, 150))
    expect(canvas).to_have_attribute("data-rows", str(proposed + 1))
    drag(page, canvas, (600, 150), (620, 205))
    drag(page, canvas, (350, 205), (617, 203))  # its end snaps to the first line's
    page.keyboard.press("2")
    drag(page, canvas, (500, 20), (600, 30))
    expect(canvas).to_have_attribute("data-rows", str(proposed + 3))
    page.keyboard.press("z")
    expect(canvas).to_have_attribute("data-rows", str(proposed + 2))
    still(output, "annotator")

    page, output = run(code)  # a new kernel
    expect(output).to_contain_text(f"2 of {proposed + 2} lines confirmed")
    output.get_by_role("button", name="save").click()
    expect(output).to_contain_text("saved 1 images")
    split = read_split(folder / "mine", "train")
    ours = split.labels.where(split.labels.scores == 1)
    assert np.allclose(ours.lines, [[400, 100, 620, 205], [350, 205, 620, 205]], atol=1.5)
    assert np.allclose(ours.lines[0, 2:], ours.lines[1, 2:], atol=0.01) and ours.classes[0] == 0 < ours.classes[1]
    assert sum(entry["confirmed"] for entry in read_json(split.origin)["annotations"]) == 2
    assert NAME in output.inner_text() and page.title() != "ran" and not output.locator("img").count()


def test_a_slider_redraws_the_explorer(lab):
    page, output = lab[0]("from lineae.widgets import explore\nexplore()")
    canvas, queries = output.locator(".lineae-canvas").last, lineae.load().config.inference.num_queries
    output.get_by_role("button", name="▶").click()
    expect(output).to_contain_text("000001.jpg")
    still(output, "explorer")
    assert 0 < int(canvas.get_attribute("data-rows")) < queries
    handle = output.locator(".noUi-handle").first
    handle.hover()
    page.mouse.down()
    page.mouse.move(0, handle.bounding_box()["y"])
    page.mouse.up()
    expect(canvas).to_have_attribute("data-rows", str(queries))


def test_the_browser_and_the_inside_view(lab):
    _, output = lab[0]("from lineae.widgets import browse\nbrowse()")
    output.locator(".lineae-canvas").press("ArrowRight")
    expect(output).to_contain_text("000001.jpg")
    still(output, "browser")

    _, output = lab[0]("from lineae.widgets import inside\ninside()")
    config = lineae.load().config
    dots = config.transformer.nheads * sum(config.decoder.dec_n_points)
    expect(output.locator(".lineae-canvas").last).to_have_attribute("data-rows", str(dots + 2))  # and two lines
    still(output, "inside")


def test_the_monitor_follows_a_run_in_its_own_kernel(lab):
    count, epochs = (64, 6) if "LINEAE_STILLS" in os.environ else (2, 2)
    options = {"data": f"synth:objects:{count}:256", "epochs": epochs, "batch_size": 4, "input_size": 256}
    training = f"lineae.train(output_dir='runs/screws', **{options})"
    page, _ = lab[0](f"import lineae.widgets\ndisplay(lineae.widgets.monitor('runs/screws'))\n{training};")
    output = page.locator(".jp-OutputArea-output", has=page.locator(".lineae-canvas"))
    expect(output).to_contain_text("complete", timeout=180_000)
    still(output, "monitor")
