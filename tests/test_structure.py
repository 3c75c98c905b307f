import argparse
import ast
import dataclasses
import graphlib
import importlib.util
import inspect
import itertools
import operator
import subprocess
import sys
import types
from typing import Any

import jaxlinreg as jlr
from jaxlinreg._cli import arguments

from .reference import ROOT

LAYERS = [
    {"_runtime", "_files", "_chemistry"},
    {"_arrays"},
    {"_linalg"},
    {"tables"},
    {"_components"},
    {"basis", "gaussian"},
    {"kernels"},
    {"_inference"},
    {"criteria", "_region"},
    {"_selection"},
    {"design"},
    {"stream"},
    {"_spaces", "_preprocessing"},
    {"_fit"},
    {"_suggest"},
    {"diagnostics", "_storage"},
    {"sklearn", "optuna", "plot", "_cli", "__main__", "__init__"},
]


def imports(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_and_adapters_use_the_public_api():
    level = {part: number for number, layer in enumerate(LAYERS) for part in layer}
    for path in (ROOT / "jaxlinreg").rglob("*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for top, *rest in (name.split(".") for name in imports(path)):
            assert top == "jaxlinreg" or "_src" not in rest, path
            if top == "jaxlinreg" and rest:
                assert level[rest[0]] <= level[own], (path, rest)
                if own in ("sklearn", "optuna", "plot", "_cli") and rest[0] not in (own, "_files"):
                    assert not any(part.startswith("_") for part in rest), (path, rest)


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("jaxlinreg/*/**/*.py")}
    graph = {module: {name.rpartition(".")[0] for name in imports(path)} for module, path in paths.items()}
    assert "jaxlinreg._inference.model" in graph["jaxlinreg._inference.beliefs"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_core_imports_no_extra_and_changes_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
from jaxlinreg import *
assert before.items() <= jax.config.values.items()
assert not {"pandas", "sklearn", "matplotlib", "optuna", "rdkit"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def signature(fn):
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(fn).parameters.values()]
    return str(inspect.Signature(plain))


def describe(name, value):
    if isinstance(value, types.ModuleType):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, type) and issubclass(value, BaseException):
        yield f"{name} < {value.__base__.__name__}"
    elif isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        # Results are made by the library and may gain fields, so their constructors are not pinned.
        is_result = fields and (value.__init__.__code__.co_filename == "<string>") and ".basis." not in name
        yield name if is_result else name + signature(value)
        members = {key: member for key, member in vars(value).items() if not key.endswith("_request")}
        if dataclasses.is_dataclass(value) and issubclass(value, jlr.basis.Basis | jlr.criteria.Criterion):
            members = {}  # those of its base
        for key in sorted(key for key in {*fields, *members} if not key.startswith("_")):
            yield f"{name}.{key}" + (signature(members[key]) if inspect.isfunction(members.get(key)) else "")
    else:
        yield name + signature(value)


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, sub in action.choices.items():
                yield from flags(f"{name} {command}", sub)
        else:
            flag = " ".join(action.option_strings) or action.dest.upper()
            yield f"{name} {flag}" + f" {{{','.join(action.choices or ())}}}" * bool(action.choices)


def surface():
    modules = [describe(f"jlr.{name}", getattr(jlr, name)) for name in ("plot", "sklearn", "optuna")]
    return [*describe("jlr", jlr), *itertools.chain(*modules), *flags("jaxlinreg", arguments.make_parser())]


def test_the_public_surface_changes_only_on_purpose():
    assert surface() == (ROOT / "tests" / "public_surface.txt").read_text().splitlines()


def test_every_public_argument_is_typed_and_documented():
    for line in surface():
        name = line.partition("(")[0]
        if "(" in line and not name.startswith("jlr.sklearn"):
            value = operator.attrgetter(name.removeprefix("jlr."))(jlr)
            is_method = "(self" in line
            for parameter in inspect.signature(value).parameters.values():
                if parameter.name not in ("self", "args", "kwargs"):
                    assert parameter.annotation is not parameter.empty, (name, parameter.name)
                    assert parameter.annotation is not Any or parameter.name == "params", (name, parameter.name)
                    assert is_method or f"{parameter.name}: " in value.__doc__, (name, parameter.name)
