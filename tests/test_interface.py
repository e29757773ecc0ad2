"""What has been released must keep working."""

import inspect
import json
import operator

import typer

import avu
from avu.cli.main import app
from avu.research.experiments.launch import composed
from tests.conftest import ROOT


def signatures():
    """Each public callable's parameters, with their defaults. Keyword-only ones follow a star."""
    found = {}
    for name in (*avu.__all__, *(f"functional.{name}" for name in avu.functional.__all__)):
        thing = operator.attrgetter(name)(avu)
        members = {name: thing}
        if inspect.isclass(thing):
            fields = getattr(thing, "__dataclass_fields__", {})
            public = [key for key in (*vars(thing), *fields) if not key.startswith("_")]
            members = {name: None} | {f"{name}.{key}": getattr(thing, key, None) for key in public}
        for label, member in members.items():
            parameters = inspect.signature(member).parameters if inspect.isroutine(member) else {}
            found[label] = [
                "*" * (p.kind == p.KEYWORD_ONLY) + str(p.replace(annotation=p.empty))
                for p in parameters.values()
            ]
    return found


def flags():
    commands = typer.main.get_command(app).commands.items()
    return [
        f"{name} {flag}"
        for name, command in commands
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("-")
    ]


def config_keys():
    def keys(node, prefix):
        for key, value in node.items():
            yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]

    files = sorted((ROOT / "conf").glob("*/*.yaml"))
    return [*keys(composed([]), ""), *(f"{file.parent.name}={file.stem}" for file in files)]


def test_no_released_name_argument_flag_or_key_has_gone():
    released = json.loads((ROOT / "tests" / "fixtures" / "interface.json").read_text())
    now = signatures()
    for name, parameters in released["python"].items():
        # A parameter that had no default may gain one.
        found = [p.split("=")[0] if p.split("=")[0] in parameters else p for p in now[name]]
        positional = [parameter for parameter in parameters if not parameter.startswith("*")]
        assert found[: len(positional)] == positional and set(parameters) <= set(found), name
    assert set(released["flags"]) <= set(flags())
    assert set(released["config"]) <= set(config_keys())
