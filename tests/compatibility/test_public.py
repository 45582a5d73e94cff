"""What is released stays: names, signatures and flags. A line of public.txt goes only with a step in CHANGELOG.md."""

import inspect
import pkgutil
import re
import runpy
import subprocess
import sys
import sysconfig
import zipfile

import pytest

import raymx
from raymx.cli.parser import parser
from tests.support import ROOT


def describe(name, thing):
    """One line for each name, and one for each parameter with its place, kind and default."""
    yield name
    if inspect.ismodule(thing):
        own = [
            each
            for each, value in vars(thing).items()
            if getattr(value, "__module__", None) == thing.__name__ and inspect.isclass(value)
        ]
        for each in getattr(thing, "__all__", own):
            yield from describe(f"{name}.{each}", getattr(thing, each))
    elif callable(thing) and not (inspect.isclass(thing) and issubclass(thing, Exception)):
        for place, each in enumerate(inspect.signature(thing).parameters.values()):
            default = "" if each.default is each.empty else "=" + re.sub(r" at 0x\w+", "", repr(each.default))
            yield f"{name}({'*' if each.kind == each.KEYWORD_ONLY else place}: {each.name}{default})"
        for each, value in vars(thing).items() if inspect.isclass(thing) else ():
            if not each.startswith("_") and (inspect.isfunction(value) or isinstance(value, property | classmethod)):
                yield from describe(f"{name}.{each}", getattr(thing, each))


def interface():
    commands = parser()._subparsers._group_actions[0].choices
    flags = [
        f"raymx {name} {flag}"
        for name, command in commands.items()
        for action in command._actions
        for flag in action.option_strings or [action.metavar]
    ]
    return [*describe("raymx", raymx), *flags]


def is_in_the_manual(line):
    """Of a class's methods and properties, it shows only Model's and Trainer's."""
    member = re.match(r"raymx(?:\.[a-z]+)?\.([A-Z]\w+)\.\w+", line)
    return not member or member[1] in ("Model", "Trainer")


def test_the_reference_is_current_and_describes_every_argument():
    reference = runpy.run_path(ROOT / "docs/make_reference.py")
    assert reference["PAGE"].read_text() == reference["page"](), "run make reference"
    for _, name, thing in reference["listed"]():
        text, arguments = reference["described"](thing)
        named = [each for names in arguments for each in names.split(", ")]
        assert text and sorted(named) == sorted(each.name for each in reference["parameters_of"](thing)), name


def test_the_manual_shows_all_that_is_pinned():
    shown = set(re.findall(r"[\w-]+", (ROOT / "docs/reference.md").read_text()))
    for line in (ROOT / "tests/fixtures/public.txt").read_text().splitlines():
        name = re.sub(r"=.*", "", line)
        assert set(re.findall(r"-*[A-Za-z][\w-]*", name)) - {"self", "--help", "-h"} <= shown, line


def test_the_public_interface_is_as_pinned():
    assert list(filter(is_in_the_manual, interface())) == (ROOT / "tests/fixtures/public.txt").read_text().splitlines()


def test_all_that_a_release_had_is_still_there():
    released = (ROOT / "tests/fixtures/release-0.1.0/public.txt").read_text().splitlines()
    upgraded = {"raymx.Checkpoints(*: every_s=None)"}  # CHANGELOG.md has the step.
    assert set(released) - set(interface()) == upgraded


@pytest.mark.parametrize("order", ["mxnet, raymx", "raymx, mxnet"])
def test_either_import_order(order, tmp_path):
    subprocess.run([sys.executable, "-c", f"import {order}; raymx.Model"], cwd=tmp_path, check=True)


def test_no_module_hides_a_public_function():
    modules = {each.name for each in pkgutil.iter_modules(raymx.__path__)}
    assert modules.intersection(raymx.__all__) == {"callbacks", "data", "events", "kvstore"}


def test_a_server_of_fused_kernels_needs_no_mxnet():
    subprocess.run(
        [sys.executable, "-c", "import sys, raymx.server.server; assert 'mxnet' not in sys.modules"], check=True
    )


def test_the_wheel_has_every_module_and_repairs_mxnet_by_itself(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {str(path.relative_to(ROOT)) for path in ROOT.glob("raymx/**/*.py")} <= set(wheel.namelist())
        assert {"raymx/report/report.html.jinja"} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    # With -S, no .pth file runs but the wheel's.
    code = "import site, sys; site.addsitedir('site'); sys.path.append(sys.argv[1]); import mxnet"
    code += "; assert 'raymx' not in sys.modules"
    subprocess.run([sys.executable, "-S", "-c", code, sysconfig.get_path("purelib")], cwd=tmp_path, check=True)
