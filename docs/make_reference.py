"""Writes reference.md from raymx's docstrings and from the command's help."""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import raymx
from raymx.cli.parser import parser

PAGE = Path(__file__).with_name("reference.md")
SECTIONS = {
    "Training": ["Model", "Trainer", "Result", "Status"],
    "Settings": ["Workers", "Store", "Checkpoints"],
    "Scripts": ["parallel", "run", "resumable", "shard", "rank", "size", "kvstore"],
    "Readers": ["data"],
    "Callbacks": ["callbacks"],
}
WITH_MEMBERS = (raymx.Model, raymx.Trainer)


def described(thing: Any) -> tuple[str, dict[str, str]]:
    """Its docstring's text, and the entries under "Args:" by their names."""
    text, _, listed = (inspect.getdoc(thing) or "").partition("\nArgs:\n")
    entries = re.findall(r"(?m)^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", listed)
    return " ".join(text.split()), {names: " ".join(meaning.split()) for names, meaning in entries}


def parameters_of(thing: Any) -> list[inspect.Parameter]:
    found = inspect.signature(thing).parameters.values() if callable(thing) else ()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def listed() -> Iterator[tuple[str, str, Any]]:
    """The section, the name and the object of each entry."""
    for section, names in SECTIONS.items():
        for name in names:
            thing = getattr(raymx, name)
            if inspect.ismodule(thing):
                yield from ((section, f"{name}.{each}", getattr(thing, each)) for each in thing.__all__)
                continue
            yield section, name, thing
            members = [each for each in vars(thing) if each[0] != "_"] if thing in WITH_MEMBERS else []
            yield from ((section, f"{name}.{each}", getattr(thing, each)) for each in members)


def entry(name: str, thing: Any) -> Iterator[str]:
    text, arguments = described(thing)
    signature = str(inspect.Signature(parameters_of(thing))) if callable(thing) else ""
    signature = re.sub(r"<mxnet.initializer.Uniform.*?>", "mx.init.Uniform(0.01)", signature).replace("Ellipsis", "...")
    if not arguments:
        yield f"**`{name}{signature}`**: {text}\n"
        return
    yield f"### {name}\n\n`{name}{signature}`\n\n{text}\n"
    yield from (f"- `{names}`: {meaning}" for names, meaning in arguments.items())
    yield ""


def events() -> Iterator[str]:
    yield "## Events\n\nThey are in `raymx.events`. `str(event)` is its log line.\n"
    for name, kind in vars(raymx.events).items():
        if inspect.isclass(kind) and issubclass(kind, raymx.events.Event):
            inherited = getattr(kind.__base__, "__dataclass_fields__", ())
            own = [each.name for each in dataclasses.fields(kind) if each.name not in inherited]
            shown = [kind.__base__.__name__] if kind.__base__ is raymx.events.MemberEvent else []
            yield f"- `{name}({', '.join(shown + own)})`: {described(kind)[0]}"
    yield "\n## Errors and warnings\n"
    for name in raymx.__all__:
        if name.endswith(("Error", "Warning")):
            yield f"- `{name}`: {described(getattr(raymx, name))[0]}"


def commands() -> Iterator[str]:
    yield "\n## Command line\n\nBad input exits with 2, and other errors with 1."
    first_with: dict[str, str] = {}
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        yield f"\n### raymx {name}\n\n{command.description}\n"
        shared: dict[str, list[str]] = {}
        for action in command._actions[1:]:
            line = option(action)
            if first_with.setdefault(line, name) == name:
                yield line
            else:
                shared.setdefault(first_with[line], []).append((action.option_strings or [action.metavar])[0])
        yield from (f"- `{', '.join(flags)}`: as for `{other}`" for other, flags in shared.items())


def option(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices and not action.metavar else action.metavar or ""
    usage = f"{', '.join(action.option_strings)} {value}".strip()
    return f"- `{usage}`: {action.help % {'default': action.default}}"


def page() -> str:
    lines = ["# Reference\n\n<!-- Written by make_reference.py. Edit the docstrings, and run `make reference`. -->\n"]
    last = None
    for section, name, thing in listed():
        lines += [f"## {section}\n"] if section != last else []
        lines += entry(name, thing)
        last = section
    return "\n".join([*lines, *events(), *commands()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
