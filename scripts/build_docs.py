"""Build the README or the documentation site. Notebooks are shown with their stored outputs, and are never run.

python scripts/build_docs.py readme                      # README.md, from nbs/index.ipynb
python scripts/build_docs.py site                        # all of nbs/, into _docs/; this needs Quarto
python scripts/build_docs.py site manual/1_predict.md    # only these pages, as a preview
"""

import argparse
import ast
import base64
import re
import shutil
import subprocess
from pathlib import Path

import nbformat
from reference import expand

ROOT = Path(__file__).resolve().parent.parent
SOURCE, STAGE, SITE = ROOT / "nbs", ROOT / "_proc", ROOT / "_docs"
DIRECTIVE = re.compile(r"^#\| *(.*)\n?", re.MULTILINE)
NOT_RUN = {"gpu": "This needs a GPU.", "slow": "This takes minutes."}


def fenced(text: str, kind: str) -> str:
    fence = "````" if "```" in text else "```"
    return f"{fence}{kind}\n{text.rstrip()}\n{fence}"


def only_imports(code: str) -> bool:
    def imports(node: ast.stmt) -> bool:
        return all(map(imports, node.body)) if isinstance(node, ast.If) else type(node) in (ast.Import, ast.ImportFrom)

    return all(map(imports, ast.parse(code).body))


def output_markdown(output: nbformat.NotebookNode, name: str, images: dict[str, bytes]) -> str:
    """One stored output. An image is added to `images`, under `name` and its suffix."""
    data = output.get("data", {"text/plain": output.get("text", "")})
    for kind in ("png", "jpeg"):
        if encoded := data.get(f"image/{kind}"):
            images[f"{name}.{kind}"] = base64.b64decode(encoded)
            return f"![]({name}.{kind})"
    return data.get("text/markdown") or fenced(data.get("text/plain", ""), "{.output}")


def notebook_markdown(path: Path) -> tuple[str, dict[str, bytes]]:
    """A notebook's prose, code and outputs, with its imports folded away at the end; and the images that it shows."""
    parts, imports, images = [], [], {}
    for cell in nbformat.read(path, 4).cells:
        directives, code = set(DIRECTIVE.findall(cell.source)), DIRECTIVE.sub("", cell.source).strip()
        if cell.cell_type == "markdown":
            parts.append(cell.source)
        elif "hide" in directives or not code:
            continue
        elif path.parent.name != "tutorials" and only_imports(code):  # a tutorial's reader needs to copy them
            imports.append(code)
        else:
            remarks = [f"# {NOT_RUN[flag]}" for flag in NOT_RUN if flag in directives]
            kind = "{.python .exported}" if directives & {"export", "exports", "exporti"} else "python"
            parts += [] if "echo: false" in directives else [fenced("\n".join([*remarks, code]), kind)]
            parts += [output_markdown(one, f"{path.stem}_files/{len(images) + 1}", images) for one in cell.outputs]
    if imports:
        listing = fenced("\n\n".join(imports), "python")
        parts.append(f"<details><summary>The imports of this notebook</summary>\n\n{listing}\n\n</details>")
    return "\n\n".join(parts) + "\n", images


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def readme_files() -> dict[str, bytes]:
    """README.md and its images. The notebook's links are relative to nbs/, and the README's to the root."""
    text, images = notebook_markdown(SOURCE / "index.ipynb")
    text = re.sub(r"\]\((?!https?:|index_files/)", "](nbs/", text)
    return images | {"README.md": f"<!-- Generated from nbs/index.ipynb by `make readme`. -->\n\n{text}".encode()}


def stage(path: Path) -> None:
    """Write a page of nbs/ as the plain Markdown that Quarto renders."""
    text, images = notebook_markdown(path) if path.suffix == ".ipynb" else (expand(path.read_text("utf-8")), {})
    if head := re.match(r"# (.*)\n+(?:> (.*(?:\n> .*)*)\n)?", text):
        title, summary = head[1], (head[2] or "").replace("\n> ", " ")
        text = f"---\ntitle: |\n  {title}\ndescription: |\n  {summary}\n---\n{text[head.end() :]}"
    text = re.sub(r"(\]\((?!https?:)[^)\s]+)\.ipynb(?=[)#])", r"\1.md", text)
    write_files(STAGE / path.parent.relative_to(SOURCE), images | {f"{path.stem}.md": text.encode()})


def build_site(pages: list[str]) -> None:
    if not shutil.which("quarto"):
        raise SystemExit("the site needs Quarto: https://quarto.org")
    for folder in (STAGE, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(SOURCE, STAGE, ignore=shutil.ignore_patterns("*.ipynb", "*.md", ".*"))
    for path in (*SOURCE.rglob("*.md"), *SOURCE.rglob("*.ipynb")):
        if ".ipynb_checkpoints" not in path.parts:
            stage(path)
    for page in pages or ["."]:
        subprocess.run(
            ["quarto", "render", page.replace(".ipynb", ".md"), "--log-level=warning"], cwd=STAGE, check=True
        )
    (STAGE / "_docs").rename(SITE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("product", choices=["readme", "site"])
    parser.add_argument("pages", nargs="*", help="paths within nbs/")
    arguments = parser.parse_args()
    if arguments.product == "readme":
        write_files(ROOT, readme_files())
    else:
        build_site(arguments.pages)
