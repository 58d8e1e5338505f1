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
from lineae.io.images import read_image, write_image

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


def drag(page, canvas, start, end, holding=None, cancel=False, width=640):
    """Between two points in the pixels of an image of this width."""
    frame = canvas.bounding_box()
    (x1, y1), (x2, y2) = np.array([start, end]) * frame["width"] / width + [frame["x"], frame["y"]]
    page.mouse.move(x1, y1)
    if holding:
        page.keyboard.down(holding)
    page.mouse.down()
    page.mouse.move(x2, y2, steps=4)
    if cancel:
        page.keyboard.press("Escape")
    page.mouse.up()
    if holding:
        page.keyboard.up(holding)


def expect_rows(canvas, count):
    expect(canvas).to_have_attribute("data-rows", str(count))


def turn_by(canvas, action):
    """Do something that shows another image, and wait for it."""
    serial = canvas.get_attribute("data-serial")
    action()
    expect(canvas).not_to_have_attribute("data-serial", serial)


def annotator(lab, name, arguments):
    """On a wide image and a tall one in a sub-folder, with the output among them."""
    run, folder = lab
    if not (folder / name).exists():
        write_image(folder / name / "tall/b.png", read_image(lineae.SAMPLE).transpose(1, 0, 2).copy())
        shutil.copy(lineae.SAMPLE, folder / name / "a.jpg")
    page, output = run(f"from lineae.widgets import annotate\nannotate('{name}', '{name}/mine', {arguments})")
    expect(canvas := output.locator(".lineae-canvas")).to_have_attribute("data-serial", "1")
    return page, output, canvas, folder / name / "mine"


def test_what_is_drawn_is_what_is_saved(lab):
    page, output, canvas, folder = annotator(lab, "drawn", f"classes=['roof', {NAME!r}]")
    expect_rows(canvas, 0)  # the bundled model does not know these classes
    drag(page, canvas, (400, 100), (600, 150))
    expect_rows(canvas, 1)
    drag(page, canvas, (600, 150), (620, 205))  # moves that end
    page.keyboard.press("2")
    drag(page, canvas, (350, 205), (617, 203))  # snaps to it
    drag(page, canvas, (20, 20), (90, 90), cancel=True)
    for y in (300, 320):
        drag(page, canvas, (50, y), (200, y))
    expect_rows(canvas, 4)
    drag(page, canvas, (30, 280), (220, 340), holding="Control")
    page.keyboard.press("Delete")
    expect_rows(canvas, 2)
    page.keyboard.press("h")
    expect_rows(canvas, 0)
    page.keyboard.press("h")

    turn_by(canvas, lambda: page.keyboard.press("Enter"))
    assert (frame := canvas.bounding_box())["height"] > frame["width"] and frame["y"] + frame[
        "height"
    ] < page.viewport_size["height"]
    page.keyboard.press("Enter")
    expect(output).to_contain_text("no line is confirmed")
    for key in ("z", "z", "y", "y"):  # back across the page turn, and forward again
        page.keyboard.press(key)
    output.get_by_placeholder("class name").fill("rail")
    assert NAME in output.inner_text() and page.title() != "ran" and not output.locator("img").count()
    output.get_by_role("button", name="rename class").click()
    expect(output).to_contain_text("2 rail")
    turn_by(canvas, lambda: page.keyboard.press("n"))

    split = read_split(folder, "train")
    assert np.allclose(split.labels.lines, [[400, 100, 620, 205], [350, 205, 620, 205]], atol=1.5)
    assert np.allclose(split.labels.lines[0, 2:], split.labels.lines[1, 2:], atol=0.01)
    assert (len(split), split.labels.classes.tolist(), split.class_names) == (1, [0, 1], ("roof", "rail"))

    page, output, canvas, _ = annotator(lab, "drawn", "")  # a new kernel
    expect(output).to_contain_text("2 of 2; 1 done")
    turn_by(canvas, lambda: output.locator("select[size]").select_option(index=0))
    page.keyboard.press("o")
    expect(output).to_contain_text("0 done")
    assert read_split(folder, "train") is None


def test_proposals_are_labels_only_once_confirmed(lab):
    page, output, canvas, folder = annotator(lab, "proposed", "threshold=0.4")
    proposals = lineae.load(backend="torch").predict(lineae.SAMPLE, 0.4)
    shown, start = int(canvas.get_attribute("data-rows")), proposals[proposals.lengths > 60].xyxy[0, :2]
    assert 0.9 * len(proposals) < shown <= len(proposals)  # near copies are offered once
    drag(page, canvas, start, (600, 30))  # from a proposal's end
    expect_rows(canvas, shown + 1)
    still(output, "annotator")
    for key in ("Shift+Enter", "Control+a"):
        page.keyboard.press(key)
    output.get_by_role("button", name="delete").click()
    page.keyboard.press("x")
    expect_rows(canvas, 1)
    assert page.locator(".jp-Cell").count() == 1
    page.keyboard.press("z")
    expect_rows(canvas, shown + 1)
    turn_by(canvas, lambda: page.keyboard.press("Enter"))
    assert np.allclose(read_split(folder, "train").labels.lines, [[*start, 600, 30]], atol=1.5)

    accepted = int(canvas.get_attribute("data-rows"))
    for key in ("a", "Enter"):
        page.keyboard.press(key)
    expect(output).to_contain_text("All images are done")
    assert [len(record.labels.lines) for record in read_split(folder, "train")] == [1, accepted] and accepted > 10


def test_the_fine_tuned_model_proposes(lab):
    options = {"steps": 1, "batch_size": 1, "input_size": 64, "num_queries": 50, "validation_render_count": 0}
    page, output, canvas, folder = annotator(lab, "tuned", f"classes='pen', train_options={options}")
    drag(page, canvas, (100, 100), (300, 200))
    turn_by(canvas, lambda: page.keyboard.press("Enter"))
    drag(page, canvas, (100, 100), (300, 200))
    page.keyboard.press("Enter")
    output.get_by_role("button", name="fine-tune").click()
    expect(output).to_contain_text("The fine-tuned model now makes the proposals", timeout=180_000)
    assert lineae.load(read_json(folder / "edits/session.json")["model"], backend="torch").class_names == ("pen",)


def test_the_explorer(lab):
    run, folder = lab
    models = "[lineae.load(backend='torch', input_size=size) for size in (512, 256)]"
    page, output = run(f"import lineae\nlineae.widgets.explore(models={models})")
    left, right = output.locator(".lineae-canvas").all()
    output.get_by_role("button", name="▶").click()
    expect(output).to_contain_text("000001.jpg")
    still(output, "explorer")
    left.click()
    page.mouse.wheel(0, -400)
    expect(right).to_have_attribute("data-zoom", "2.72")
    assert left.bounding_box()["width"] > 400

    write_image(large := folder / "large.png", np.random.default_rng(0).integers(0, 256, (2200, 2200, 3), np.uint8))
    for _ in range(2):
        output.locator("input[type=file]").set_input_files(large)
        expect(output).to_contain_text("large.png")
        output.get_by_role("button", name="▶").click()
        expect(output).not_to_contain_text("large.png")
    assert large.stat().st_size > 12e6

    output.locator("input[type=file]").set_input_files(lineae.SAMPLE)
    expect(output).to_contain_text("sample.jpg")
    handle = output.locator(".noUi-handle").first
    handle.hover()
    page.mouse.down()
    page.mouse.move(0, handle.bounding_box()["y"])
    page.mouse.up()
    expect_rows(left, len(lineae.load(backend="torch").predict(lineae.SAMPLE, threshold=0)))


def test_the_browser_and_the_inside_view(lab):
    _, output = lab[0]("from lineae.widgets import browse\nbrowse()")
    output.locator(".lineae-canvas").press("ArrowRight")
    expect(output).to_contain_text("000001.jpg")
    still(output, "browser")

    _, output = lab[0]("from lineae.widgets import inside\ninside()")
    config = lineae.load(backend="torch").config
    dots = config.transformer.nheads * sum(config.decoder.dec_n_points)
    expect_rows(output.locator(".lineae-canvas").last, dots + 2)  # and two lines
    still(output, "inside")


def test_the_monitor_follows_a_run_in_its_own_kernel(lab):
    count, epochs = (64, 6) if "LINEAE_STILLS" in os.environ else (2, 2)
    options = {"data": f"synth:objects:{count}:256", "epochs": epochs, "batch_size": 4, "input_size": 256}
    training = f"lineae.train(output_dir='runs/screws', **{options})"
    page, _ = lab[0](f"import lineae.widgets\ndisplay(lineae.widgets.monitor('runs/screws'))\n{training};")
    output = page.locator(".jp-OutputArea-output", has=page.locator(".lineae-canvas"))
    expect(output).to_contain_text(f"complete, epoch {epochs} of {epochs}", timeout=180_000)
    still(output, "monitor")
