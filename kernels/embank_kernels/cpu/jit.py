"""The decorator for Numba kernels, and their cache on disk.

Numba's own cache raises on a read-only disk, misses changes to the files that a kernel imports,
and shares an index file between racing processes. This one names each file by all that shaped it.
Numba has no public way to replace its cache, which is why pyproject.toml bounds its version.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast, overload

import llvmlite
import numba
from numba.core import caching, compiler, serialize
from numba.types import unliteral

Function = TypeVar("Function", bound=Callable[..., Any])

_NO_FOLDER = OSError, RuntimeError  # The second is for a user without a home.


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(**options: Any) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """`numba.njit`, cached and without the GIL. Division by zero follows IEEE 754."""
    if function is None:
        return functools.partial(kernel, **options)
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    dispatcher._cache = _Cache(function)
    return dispatcher


def routine(function: Function, /, **options: Any) -> Function:
    """A kernel that only kernels call, which makes it quicker to compile."""
    no_wrappers = kernel(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)
    dispatcher: Any = no_wrappers(function)
    # Numba would compile it again for each constant that it is called with.
    find = dispatcher.get_call_template
    dispatcher.get_call_template = lambda takes, named: find(tuple(map(unliteral, takes)), named)
    return cast(Function, dispatcher)


def cache_folder() -> Path:
    if named := os.environ.get("EMBANK_CACHE_DIR"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "embank"


class _Cache(caching.NullCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        self._function = function
        # Read now: by the time of the first call, an upgrade may have replaced the files.
        self._sources = _source_digest(function.__module__)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            saved = self._path(signature, context.codegen()).read_bytes()
        except _NO_FOLDER:
            return None
        checksum, payload = saved[:32], saved[32:]
        if checksum != hashlib.sha256(payload).digest():
            return None
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # Such code holds addresses of this process.
            return
        payload = serialize.dumps(compiled._reduce())
        with contextlib.suppress(*_NO_FOLDER):  # Then every start compiles.
            path = self._path(signature, compiled.codegen)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                draft.write(hashlib.sha256(payload).digest() + payload)
            Path(draft.name).chmod(0o644)
            Path(draft.name).replace(path)

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        key = (
            self._sources,
            _describe(function),
            str(signature),
            codegen.magic_tuple(),
            numba.__version__,
            llvmlite.__version__,
            numba.config.BOUNDSCHECK,
            sys.version_info[:2],
        )
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        return cache_folder() / f"{function.__name__}-{digest}"


def _describe(value: Any) -> str:
    """Tells apart the closures of one function, by what they hold and what that holds in turn."""
    value = getattr(value, "py_func", None) or getattr(value, "_defn", value)  # Kernel, intrinsic.
    if not inspect.isfunction(value):
        return repr(value)
    held = [_describe(cell.cell_contents) for cell in value.__closure__ or ()]
    return f"{value.__module__}.{value.__qualname__}({', '.join(held)})"


@functools.cache
def _source_digest(module: str) -> str:
    """Covers a module and every Embank module that it imports, directly or not."""
    sources: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name not in sources:
            sources[name], imported = _read_module(name)
            waiting += imported
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


@functools.cache
def _read_module(name: str) -> tuple[str, list[str]]:
    """The source, and the Embank modules named by its top-level `from ... import` lines."""
    source = Path(str(sys.modules[name].__file__)).read_text(encoding="utf-8")
    imported = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("embank_"):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported.append(submodule if submodule in sys.modules else str(node.module))
    return source, imported
