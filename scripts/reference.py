"""The generated parts of the API reference, from the package's signatures, docstrings and option declarations.

A page asks for a part with a comment on a line of its own:

    <!-- api: lineae.load -->                              the signature, the arguments, and a class's members
    <!-- options: lineae.core.config.ModelConfig -->       a table for each group of options
    <!-- command: lineae -->                               the help of the command and of every sub-command
"""

import inspect
import io
import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from lineae.cli.__main__ import main
from lineae.core.config import InferenceOptions, ModelConfig
from lineae.core.options import Option, describe_need, option_groups, options_help
from lineae.training.options import TrainConfig

MARKER = re.compile(r"^<!-- (api|options|command): (\S+) -->$", re.MULTILINE)
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: +.*)?\n)*)", re.MULTILINE)
TAKE_OPTIONS = {"lineae.train": (ModelConfig, TrainConfig), "lineae.load": (InferenceOptions,)}


def entries(section: str) -> dict[str, str]:
    """The `name: description` entries of a section of a Google-style docstring."""
    found = re.findall(r"^\**(\w+): (.*(?:\n +.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in found}


def definitions(terms: dict[str, str]) -> str:
    return "\n\n".join(f"`{term}`\n:   {text}" for term, text in terms.items())


def plain(annotation: Any) -> str:
    """A type as its source spells it, without the modules' names."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"ForwardRef\('(.*?)'\)", r"\1", re.sub(r"\b(?:[a-z_]\w*\.)+(?=\w)", "", text))
    return re.sub(r"ndarray\[.*?dtype\[\w+\]\]", "ndarray", text).replace("PathLike[str]", "PathLike")


@dataclass
class Documented:
    """A function, class or method, under the name by which users reach it."""

    name: str
    value: Any

    @cached_property
    def docstring(self) -> str:
        # `train` has the list of options appended for `help`. The site has tables of them instead.
        text = (inspect.getdoc(self.value) or "").replace(options_help(TrainConfig, ModelConfig).strip(), "")
        return text.strip() + "\n"

    @property
    def summary(self) -> str:
        return SECTION.sub("", self.docstring).strip()

    @property
    def sections(self) -> dict[str, str]:
        return {title: textwrap.dedent(body).strip() for title, body in SECTION.findall(self.docstring)}

    @property
    def parameters(self) -> list[inspect.Parameter] | None:
        """What a user passes, or None for what users do not call: a property, an error, or `Detector`."""
        is_error = inspect.isclass(self.value) and issubclass(self.value, Exception)
        if not callable(self.value) or is_error or self.name == "lineae.Detector":
            return None
        return [one for one in inspect.signature(self.value).parameters.values() if one.name != "self"]

    @property
    def arguments(self) -> dict[str, str]:
        """Each argument's description, which is empty if it has none."""
        declared = [one for config in TAKE_OPTIONS.get(self.name, ()) for one in config.declared().values()]
        known = {name: one.about for one in declared for name in (one.name, one.alias)}
        known |= entries(self.sections.get("Attributes", "")) | entries(self.sections.get("Args", ""))
        return {one.name: known.get(one.name, "") for one in self.parameters or []}

    @property
    def members(self) -> list["Documented"]:
        """A class's own public methods and properties. The methods of a widget or a `Run` only serve lineae itself."""
        if not inspect.isclass(self.value) or self.name.startswith("lineae.widgets."):
            return []
        stored = {field.name for field in fields(self.value)} if is_dataclass(self.value) else set()
        names = [name for name in vars(self.value) if not name.startswith("_") and name not in stored]
        if self.name.endswith(".Run"):
            names = [name for name in names if not callable(getattr(self.value, name))]
        return [Documented(f"{self.name}.{name}", getattr(self.value, name)) for name in names]

    def signature(self) -> str:
        words, starred = [], False
        for one in self.parameters or []:
            if one.kind is one.KEYWORD_ONLY and not starred:
                words.append("*")
            starred |= one.kind in (one.KEYWORD_ONLY, one.VAR_POSITIONAL)
            stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
            kind = "" if one.annotation is one.empty else f": {plain(one.annotation)}"
            words.append(f"{stars}{one.name}{kind}" + ("" if one.default is one.empty else f" = {shown(one.default)}"))
        returned = inspect.signature(self.value).return_annotation
        result = "" if inspect.isclass(self.value) or returned is inspect.Signature.empty else f" -> {plain(returned)}"
        inner = ", ".join(words)
        inner = inner if len(inner) < 60 else "\n" + "".join(f"    {word},\n" for word in words)
        return f"```python\n{self.name}({inner}){result}\n```"

    def markdown(self) -> str:
        parts = [self.summary] if self.parameters is None else [self.signature(), self.summary]
        attributes = entries(self.sections.get("Attributes", ""))
        attributes = {name: text for name, text in attributes.items() if name not in self.arguments}
        for title, terms in {"Arguments": self.arguments, "Attributes": attributes}.items():
            parts += [f"**{title}**", definitions(terms)] if terms else []
        for title in ("Returns", "Yields", "Raises"):
            parts += [f"**{title}:** {' '.join(self.sections[title].split())}"] if title in self.sections else []
        for member in self.members:
            parts += [f"## `{'.'.join(member.name.split('.')[-2:])}`", member.markdown()]
        return "\n\n".join(parts)


def shown(default: Any) -> str:
    """A default value, without the paths and addresses of whoever builds the site."""
    if default == resolve_name("lineae.SAMPLE"):
        return "lineae.SAMPLE"
    if default is resolve_name("lineae.geometry.shapes.LINES"):
        return "LINES"
    return default.__name__ if callable(default) else repr(default)


def documented(name: str) -> Documented:
    module, _, attribute = name.rpartition(".")
    return Documented(name, getattr(resolve_name(module), attribute))


def option_row(one: Option) -> str:
    names = " or ".join(f"`{name}`" for name in dict.fromkeys([one.shown, one.name, one.alias]) if name)
    needs = ", ".join(describe_need(*need) for need in one.needs.items())
    needs = re.sub(r"(with(?:out)?) ([^,]+)", r"\1 `\2`", needs.replace("|", "` or `"))
    cells = names, one.about, one.allowed, f"`{one.default!r}`", one.change.value, needs
    return f"| {' | '.join(cells)} |"


def option_tables(name: str) -> str:
    head = "| Option | Description | Takes | Default | May change | Works only |\n|---|---|---|---|---|---|"
    groups = option_groups(resolve_name(name)).items()
    parts = []
    for (title, _, remark), options in ((text.partition("."), options) for text, options in groups):
        parts += [f"### {title}", remark.strip(), "\n".join([head, *map(option_row, options)])]
    return "\n\n".join(filter(None, parts))


def command_help(*words: str) -> Iterator[str]:
    """A section for this command, and then one for each of its sub-commands."""
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit), patch.dict(os.environ, COLUMNS="100"):
        main([*words, "--help"])
    text = output.getvalue().replace(options_help(TrainConfig, ModelConfig).strip(), "(see the page of options)")
    yield f"{'#' * max(2, len(words) + 1)} `{' '.join(['lineae', *words])}`\n\n```text\n{text.strip()}\n```"
    listed = re.search(r"^  COMMAND\n((?: {4}.*\n)+)", text, re.MULTILINE)
    for name in re.findall(r"^ {4}(\S+)", listed[1], re.MULTILINE) if listed else []:
        yield from command_help(*words, name)


def expand(page: str) -> str:
    """A page's text with the parts that it asks for."""
    makers = {
        "api": lambda name: documented(name).markdown(),
        "options": option_tables,
        "command": lambda _: "\n\n".join(command_help()),
    }
    return MARKER.sub(lambda marker: makers[marker[1]](marker[2]), page)
