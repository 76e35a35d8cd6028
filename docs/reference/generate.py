"""Writes the pages of this folder from the code. `make reference` runs it."""

import inspect
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import click
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

import embank.cli
import embank_server.cli
from embank_server.monitoring.metrics import CallMetrics, RouterMetrics, ServerMetrics

FOLDER = Path(__file__).parent
PROGRAMS = {"embank-server": embank_server.cli.main, "embank": embank.cli.main}
PACKAGES = "embank", "embank.torch", "embank_server", "embank_server.training", "embank_kernels"


def pages() -> dict[Path, str]:
    """The text that each page should have."""
    sources = {
        "commands.md": ("Commands", "each command's `--help`", _commands),
        "python.md": ("Python API", "the docstrings", _python),
        "grpc.md": ("gRPC API", "the comments in `proto/`", _grpc),
        "metrics.md": ("Metrics", "the metrics' own help", _metrics),
    }
    return {
        FOLDER / name: "\n\n".join(
            [f"# {title}", f"`make reference` writes this page from {source}.", *paragraphs()]
        )
        + "\n"
        for name, (title, source, paragraphs) in sources.items()
    }


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = headings, ["---"] * len(headings), *rows
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _commands() -> Iterator[str]:
    for program, group in PROGRAMS.items():
        top = click.Context(group, info_name=program, terminal_width=100)
        yield f"## {program}\n\n```text\n{top.get_help()}\n```"
        for name, command in sorted(group.commands.items()):
            context = click.Context(command, top, name, **command.context_settings)
            yield f"### {program} {name}\n\n```text\n{context.get_help()}\n```"


def _python() -> Iterator[str]:
    for package in map(import_module, PACKAGES):
        yield f"## {package.__name__}"
        for name in package.__all__:
            value = getattr(package, name)
            yield f"### {package.__name__}.{name}"
            yield from _describe(name, value)
            if inspect.isclass(value) and value is not embank.AsyncClient:  # It mirrors Client.
                yield from _members(value)


def _members(kind: type) -> Iterator[str]:
    for name, member in inspect.getmembers_static(kind):
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("embank")
        if is_ours and function.__doc__ and not name.startswith("_"):
            yield f"#### {kind.__name__}.{name}"
            yield from _describe(name, member, skip=1)


def _describe(name: str, value: Any, skip: int = 0) -> Iterator[str]:
    """A signature without its annotations and its first `skip` parameters, and the docstring."""
    if inspect.isclass(value) and issubclass(value, Exception):
        bases = " and ".join(f"`{base.__name__}`" for base in value.__bases__)
        yield f"A subclass of {bases}."
    elif callable(value):
        parameters = list(inspect.signature(value).parameters.values())[skip:]
        bare = [each.replace(annotation=each.empty) for each in parameters]
        yield f"`{name}{inspect.Signature(bare)}`"
    yield _markdown(inspect.getdoc(value) or "")
    constructor = value.__init__
    if inspect.isfunction(constructor) and constructor.__doc__:
        yield _markdown(inspect.cleandoc(constructor.__doc__))


def _markdown(docstring: str) -> str:
    """Turns the entries under "Args:" and "Attributes:" into lists."""
    text = re.sub(r"^(Args|Attributes):$", r"\1:\n", docstring, flags=re.MULTILINE)
    text = re.sub(r"^    (\w+(?:, \w+)*):", r"- `\1`:", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def _grpc() -> Iterator[str]:
    buf = Path(sys.executable).with_name("buf")
    built = subprocess.check_output([buf, "build", "-o", "-"], cwd=FOLDER.parents[1])
    for file in sorted(FileDescriptorSet.FromString(built).file, key=lambda file: file.name):
        yield f"## {file.name}"
        comments = {
            tuple(place.path): " ".join(place.leading_comments.split())
            for place in file.source_code_info.location
        }
        # A comment's path is the field numbers and positions that lead to what it describes.
        for group, members, headings, cells in [
            ("service", "method", ["RPC", "takes", "returns"], _method_cells),
            ("message_type", "field", ["field", "type"], _field_cells),
            ("enum_type", "value", ["value"], lambda value, _: [f"`{value.name}`"]),
        ]:
            for position, each in enumerate(getattr(file, group)):
                path = file.DESCRIPTOR.fields_by_name[group].number, position
                number = each.DESCRIPTOR.fields_by_name[members].number
                yield f"### {each.name}\n\n{comments[path]}"
                if rows := [
                    [*cells(member, each), comments[*path, number, at]]
                    for at, member in enumerate(getattr(each, members))
                ]:
                    yield _table([*headings, "meaning"], rows)


def _link(type_name: str) -> str:
    name = type_name.rpartition(".")[2]
    return f"[{name}](#{name.lower()})"


def _method_cells(method: Any, _: Any) -> list[str]:
    return [
        f"`{method.name}`",
        "stream " * method.client_streaming + _link(method.input_type),
        "stream " * method.server_streaming + _link(method.output_type),
    ]


def _field_cells(field: Any, message: Any) -> list[str]:
    maps = {each.name: each.field for each in message.nested_type if each.options.map_entry}
    if entry := maps.get(field.type_name.rpartition(".")[2]):
        kind = f"map of {_type_of(entry[0])} to {_type_of(entry[1])}"
    elif field.label == field.LABEL_REPEATED:
        kind = f"repeated {_type_of(field)}"
    elif field.proto3_optional:
        kind = f"optional {_type_of(field)}"
    elif field.HasField("oneof_index"):
        kind = f"{_type_of(field)}, in oneof `{message.oneof_decl[field.oneof_index].name}`"
    else:
        kind = _type_of(field)
    return [f"`{field.name}`", kind]


def _type_of(field: Any) -> str:
    if field.type_name:
        return _link(field.type_name)
    return FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()


def _metrics() -> Iterator[str]:
    listed = set()
    for title, metrics in {
        "Servers and routers": CallMetrics(),
        "Servers only": ServerMetrics(),
        "Routers only": RouterMetrics(),
    }.items():
        own = [m for m in metrics.read() if m.name.startswith("embank_") and m.name not in listed]
        listed.update(each.name for each in own)
        rows = [[f"`{m.name}`", m.kind, ", ".join(m.label_names), m.meaning] for m in own]
        yield f"## {title}"
        yield _table(["metric", "type", "labels", "meaning"], rows)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
