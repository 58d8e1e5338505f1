"""The code blocks of the README and the manual run, the API reference is complete, and the README is up to date."""

import ast
import inspect
import logging
import re
import shlex
import shutil
import sys
from contextlib import chdir, suppress
from functools import partial, wraps
from pathlib import Path
from unittest.mock import patch

import cv2
import matplotlib.pyplot as plt
import numpy as np
import pytest
from conftest import ROOT
from PIL import Image

import lineae
from lineae.cli.__main__ import main
from lineae.cli.common import Parser
from lineae.core.files import write_json
from lineae.data.synthetic import synthesise

sys.path.append(str(ROOT / "scripts"))
import build_docs
import reference

pytestmark = pytest.mark.xdist_group("docs")
MANUAL = ROOT / "nbs/manual"
PAGES = [ROOT / "README.md", *sorted(MANUAL.rglob("*.md"))]
API = [name for page in PAGES for kind, name in reference.MARKER.findall(page.read_text("utf-8")) if kind == "api"]
NOT_RUN = {  # a part of the snippet, and why it is only parsed
    "lineae predict 0 --show": "needs a camera and a screen",
    "lineae data get wireframe york": "needs the network",
    "--output mine.engine": "needs a GPU",
    'device="cuda", backend="torch-compile"': "needs a GPU",
    "torchrun --nproc-per-node 4": "needs four GPUs",
    "make demo": "installs the package",
    "make test": "runs these tests",
    'from "onnxruntime-web"': "needs Node.js, and packages from the network",
}


def snippets(page):
    """Each code block of a page with its language, and each command of a shell block by itself."""
    for language, code in re.findall(r"^``` ?(\w*)\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
        for part in code.replace("\\\n", "").splitlines() if language == "sh" else [code]:
            if language != "text":
                yield language, part


class Parsed(Exception):
    """Stops a command once its flags have been read."""


def parse_command(words):
    """Read a command's flags with its real parser, and raise `LineaeError` if that refuses them."""
    real, faults = Parser.read, []

    def read(parser, *given):
        try:
            real(parser, *given)
        except lineae.LineaeError as error:
            faults.append(error)
        raise Parsed

    with patch.object(Parser, "read", read), pytest.raises(Parsed):
        main(words)
    if faults:
        raise faults[0]


def parse_only(language, code):
    if language == "python":
        calls = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
        for call in (call for call in calls if ast.unparse(call.func).startswith("lineae.")):
            signature = inspect.signature(getattr(lineae, call.func.attr))
            assert {keyword.arg for keyword in call.keywords} <= signature.parameters.keys()
    elif code.startswith("make "):
        assert f"\n{code.split()[1]}:" in (ROOT / "Makefile").read_text("utf-8")
    elif language == "sh":
        parse_command(shlex.split(re.split(r"\blineae(?:\.cli)? ", code, maxsplit=1)[1], comments=True))


def run_command(code):
    program, *words = shlex.split(code, comments=True)
    try:
        status = main(words)
    except SystemExit as stop:  # --help and --version
        status = stop.code
    assert (program, status) == ("lineae", 0), code


def smaller_train(real, *data, **given):
    """One step on small images, with no download of a backbone, and no validation unless a page needs it."""
    if given.get("resume"):
        return real(*data, **given, max_train_steps=2)
    small = {"epochs": 1, "num_workers": 0} | ({"pretrained": False} if given.get("variant") else {})
    validated = "stage" in given or str(given.get("output_dir")) == "runs/mine"
    small |= {"validation_render_count": 1} if validated else {"skip_eval": True}
    return real(*data, **{"input_size": 64, "num_queries": 300} | given | small)


def smaller_benchmark(real, *models, **given):
    return real(*models, **given | {"warmup": 1, "iterations": 2, "repeats": 1, "batch_sizes": [], "memory": False})


def smaller_synthesise(real, kind, output, **given):
    return real(kind, output, **given | {"count": 2, "val_count": 1, "size": 128})


def load_in_torch(real, model=None, *words, **given):
    """Where the back end is left open, torch spares a conversion of each model."""
    is_open = (
        "precision" not in given
        and not words
        and given.get("backend", "auto") == "auto"
        and not str(model).endswith(".onnx")
    )
    return real(model, *words, **given | ({"backend": "torch"} if is_open else {}))


def export_once(made, real, model, output, **given):
    """Several pages make the same export, and only the first has to wait for it."""
    call = inspect.signature(real).bind(str(model), str(output), **given)
    call.apply_defaults()
    if (key := repr(call.arguments)) not in made:
        made[key] = real(model, output, **given), Path(output).read_bytes()
    Path(output).write_bytes(made[key][1])
    return made[key][0]


@pytest.fixture(scope="module")
def cut_down():
    """Wraps the costly functions, under every name that the package has for them."""
    wrappers = {lineae.train: smaller_train, lineae.benchmark: smaller_benchmark, synthesise: smaller_synthesise}
    wrappers |= {lineae.load: load_in_torch, lineae.export: partial(export_once, {})}
    with pytest.MonkeyPatch.context() as patcher:
        for real, wrapper in wrappers.items():
            for module in [module for name, module in sys.modules.items() if name.split(".")[0] == "lineae"]:
                if vars(module).get(real.__name__) is real:
                    patcher.setattr(module, real.__name__, wraps(real)(partial(wrapper, real)))
        yield


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder with a small version of every file that the pages take for granted."""
    folder = tmp_path_factory.mktemp("stand_ins")
    with chdir(folder):
        photo = Image.open(lineae.SAMPLE).resize((160, 120))
        for name in ("room.jpg", "photos/a.jpg", "more/deep/b.png", "labelme/c.jpg"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            photo.save(name)
        for name in ("photos/d.jpg", "labelme/d.jpg"):
            photo.rotate(180).save(name)
        for name in "cd":
            shapes = [{"label": "line", "shape_type": "line", "points": [[10, 20], [100, 90]]}]
            size = {"imageWidth": photo.width, "imageHeight": photo.height}
            write_json(f"labelme/{name}.json", {"imagePath": f"{name}.jpg", "shapes": shapes} | size)
        Path("cutouts").mkdir()
        Image.new("RGBA", (60, 10), "red").crop((-5, -5, 65, 15)).save("cutouts/peg.png")
        video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, photo.size)
        for _ in range(2):
            video.write(np.asarray(photo))
        video.release()
        for seed, name in enumerate(["mine", "wireframe_processed", "york_processed", "coco"]):
            synthesise("boxes" if name == "coco" else "scenes", f"data/{name}", 2, 2, size=128, seed=seed)
        smaller_train(lineae.train, data="data/mine", output_dir="runs/mine")
        smaller_train(lineae.train, data="data/mine", output_dir="runs/baseline", variant="a")
        Path("runs/big").mkdir()
        shutil.copy(ROOT / "lineae/assets/default.safetensors", "runs/big/best.safetensors")
    return folder


def check_the_onnx_recipe(names):
    """The recipe of the page on deployment finds what lineae finds."""
    expected = lineae.load("runs/mine", backend="torch", nms_pixels=0).predict("room.jpg", 0, 20, refine=False)
    best = np.argsort(-names["scores"])[:20]
    np.testing.assert_allclose(names["scores"][best], expected.scores, atol=1e-3)
    inside = ((expected.xyxy > 1) & (expected.xyxy < [159, 119] * 2)).all(1)  # lineae cuts lines at the border
    distances = abs(names["segments"][None] - expected.xyxy[inside, None]).max(2).min(1)
    assert inside.any() and distances.max() < 0.1


@pytest.mark.parametrize("page", [page for page in PAGES if any(snippets(page))], ids=lambda page: page.stem)
def test_the_snippets_run(page, stand_ins, cut_down, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    if "--output runs/mine" in page.read_text("utf-8"):  # the page trains that model itself
        shutil.rmtree("runs/mine")
    # With pytest's handlers on this logger, torch describes every node that it exports, which is slow.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    plt.switch_backend("agg")
    names = {}
    for language, code in snippets(page):
        if any(part in code for part in NOT_RUN):
            parse_only(language, code)
        elif language == "python":
            exec(compile(code, f"<a block of {page.name}>", "exec"), names)
        else:
            run_command(code)
    if page.stem == "4_deploy":
        check_the_onnx_recipe(names)
    plt.close("all")
    with suppress(KeyError):
        sys.modules["ipywidgets"].Widget.close_all()  # stops the monitor's thread


def test_every_exemption_is_still_needed():
    codes = [code for page in PAGES for _, code in snippets(page)]
    assert {part: sum(part in code for code in codes) for part in NOT_RUN} == dict.fromkeys(NOT_RUN, 1)


def test_commands_within_sentences_and_tables_parse():
    spans = [span for page in PAGES for span in re.findall(r"`(lineae [a-z][^`\n]*)`", page.read_text("utf-8"))]
    assert spans
    for span in spans:
        try:
            parse_only("sh", span)
        except lineae.LineaeError as error:  # a sentence may name a command without all that it needs
            assert re.search("are required|expected at least one", str(error)), span


def test_every_public_name_has_a_page_with_an_example():
    public = {f"lineae.{name}" for name in lineae.__all__ if name != "widgets"}
    public |= {f"lineae.widgets.{name}" for name in lineae.widgets.__all__}
    texts = [page.read_text("utf-8") for page in (MANUAL / "reference").glob("*.md")]
    titles = {f"lineae.{re.search('title: (.*)', text)[1]}" for text in texts if "\n```python\n" in text}
    assert public <= titles and public - {"lineae.SAMPLE"} <= set(API)


def test_all_that_the_tutorials_import_is_in_the_reference():
    for tutorial in (ROOT / "nbs/tutorials").glob("*.ipynb"):
        text, _ = build_docs.notebook_markdown(tutorial)
        for module, names in re.findall(r"^from (lineae\S*) import (.*)", text, re.MULTILINE):
            assert {f"{module}.{name}" for name in names.split(", ")} <= set(API), tutorial.name


@pytest.mark.parametrize("name", API)
def test_everything_is_described(name):
    whole = reference.documented(name)
    for part in (whole, *whole.members):
        assert part.summary, part.name
        assert not [argument for argument, text in part.arguments.items() if not text], part.name


def test_an_argument_without_a_description_is_noticed():
    def scale(image, factor):
        """Resize an image.

        Args:
            image: An RGB
                array.
        """

    assert reference.Documented("scale", scale).arguments == {"image": "An RGB array.", "factor": ""}


def test_the_generated_pages_are_complete():
    options = reference.expand((MANUAL / "reference/20_options.md").read_text("utf-8"))
    assert "| `input_size` or `eval_spatial_size` |" in options and "| `distill_top_k` |" in options
    assert "distill_top_k" not in reference.documented("lineae.train").markdown()
    flags = reference.expand("<!-- command: lineae -->")
    assert "## `lineae predict`" in flags and "### `lineae data convert`" in flags and "--image-dir" in flags


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_readme_is_up_to_date():
    for name, content in build_docs.readme_files().items():
        assert (ROOT / name).read_bytes().replace(b"\r\n", b"\n") == content.replace(b"\r\n", b"\n"), "make readme"
