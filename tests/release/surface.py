"""Describes all that a program can name in the Embank that this interpreter imports.

Run as a script, it prints that as JSON. Each key is a promise, and its value must not change.
"""

import inspect
import json
from importlib import import_module

import click

from embank.cli import main as embank
from embank.v1 import embeddings_pb2
from embank_server.cli import main as embank_server
from embank_server.monitoring.metrics import RouterMetrics, ServerMetrics


def command_line(command, path):
    yield f"command {path}", None
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"argument {position} of {path}", argument.nargs
    for option in command.params:
        if option.required and isinstance(option, click.Option):
            yield f"required: {path} {option.opts[0]}", None
        for flag in [*option.opts, *option.secondary_opts] if option not in arguments else []:
            yield f"flag {path} {flag}", [option.is_flag, option.multiple, option.envvar or None]
            for choice in getattr(option.type, "choices", ()):
                yield f"choice {path} {flag} {choice}", None
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_line(subcommand, f"{path} {name}")


def metrics(kind):
    for reading in kind().read():
        yield f"metric {reading.name} of {kind.__name__}", reading.kind
        for label in reading.label_names:
            yield f"label {label} of {reading.name}", None


def python_names(value, path):
    yield f"name {path}", None
    if inspect.isclass(value):
        for base in value.__mro__[1:]:
            if issubclass(base, BaseException):
                yield f"{path} is caught as {base.__name__}", None
        ours = [each for each in value.__mro__ if each.__module__.startswith("embank")]
        members = {name for each in ours for name in [*vars(each), *inspect.get_annotations(each)]}
        for name in members:
            if not name.startswith("_"):
                yield from python_names(getattr(value, name, None), f"{path}.{name}")
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # It cannot be called, or is built in.
        return
    for position, each in enumerate(parameters):
        if each.name == "self" or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        yield f"parameter {each.name} of {path}", None
        if each.kind is not each.KEYWORD_ONLY:
            yield f"position of {each.name} in {path}", position
        if each.default is each.empty:
            yield f"required: {each.name} of {path}", None


def wire_names(file):
    for service in file.services_by_name.values():
        for rpc in service.methods:
            yield f"rpc {rpc.full_name}", [rpc.input_type.full_name, rpc.output_type.full_name]
    for message in file.message_types_by_name.values():
        for field in message.fields:
            yield f"field {field.full_name}", [field.number, field.type]
    for enum in file.enum_types_by_name.values():
        for value in enum.values:
            yield f"value {value.name}", value.number
    for imported in file.dependencies:
        yield from wire_names(imported)


def surface():
    found = [*command_line(embank, "embank"), *command_line(embank_server, "embank-server")]
    found += [*metrics(ServerMetrics), *metrics(RouterMetrics)]
    found += wire_names(embeddings_pb2.DESCRIPTOR)
    for package in map(import_module, ["embank", "embank_kernels", "embank_server"]):
        for name in package.__all__:
            found += python_names(getattr(package, name), f"{package.__name__}.{name}")
    return dict(found)


if __name__ == "__main__":
    print(json.dumps(surface()))
