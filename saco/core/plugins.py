"""The loader for plug-ins: users' Python files that define a method, a rater, a detector or a classifier.

A plug-in and the user modules that it imports are executed from source on every load. The files that were read are
recorded in the job context, so that editing one of them makes the job's outputs stale.
"""

import inspect
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from saco.core.digests import compute_digest
from saco.core.errors import SacoError
from saco.core.job_context import get_job_context, open_job_context
from saco.core.registry import find_defined_subclasses

Base = TypeVar("Base")
Value = TypeVar("Value")

_PLUGIN_MODULE_NAME = "saco_plugin"
_MAX_PATH_LENGTH = 249
_LIBRARY_DIRECTORIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


@dataclass(frozen=True)
class _CacheEntry:
    value: Any
    digests: dict[Path, str]

    def is_stale(self) -> bool:
        return any(compute_digest(path) != digest for path, digest in self.digests.items())


_cache: dict[tuple[str, str], _CacheEntry] = {}
_preloaded_module_names: set[str] = set()  # the modules that were imported before the first plug-in


@dataclass(frozen=True)
class Plugin:
    """An executed plug-in file. It provides either a function with an agreed name or one subclass of a base class."""

    file: Path
    options: Mapping[str, Any]
    namespace: Mapping[str, Any]

    def find_function(self, name: str, *parameter_names: str) -> Callable[..., Any] | None:
        """Return the function `name`, or None if the file does not define it.

        Raise `SacoError` unless it accepts one positional argument per parameter name, and the options as keywords.
        """
        function = self.namespace.get(name)
        if not callable(function):
            return None
        try:
            inspect.signature(function).bind(*parameter_names, **self.options)
        except TypeError as error:
            call = ", ".join([*parameter_names, *(f"{option}=..." for option in self.options)])
            raise SacoError(f"{name} in {self.file} cannot be called as {name}({call}): {error}.") from None
        except ValueError:
            pass  # A compiled function may have no signature to check.
        return function

    def get_subclass(self, base: type[Base], alternative: str) -> type[Base]:
        """Return the file's only subclass of `base`. `alternative` tells the user what the file can define instead."""
        subclasses = find_defined_subclasses(self.namespace, base)
        if len(subclasses) != 1:
            raise SacoError(
                f"{self.file} must define {alternative}, or one subclass of saco.{base.__name__}. "
                f"It defines {len(subclasses)} such subclasses."
            )
        return subclasses[0]

    def instantiate_subclass(self, base: type[Base], alternative: str) -> Base:
        """Return an instance of the file's only subclass of `base`, with the options validated against its fields."""
        from saco.core.config_model import parse_dataclass  # a GPU server may lack pydantic, and needs it only here

        subclass = self.get_subclass(base, alternative)
        try:
            return parse_dataclass(subclass, self.options)
        except SacoError as error:
            raise SacoError(f"Invalid options for {self.file}: {error}") from None


def load_plugin(file: Path, options: Mapping[str, Any] | None = None) -> Plugin:
    """Execute the plug-in `file`, which the config gives with `options`."""
    if not file.is_file():
        raise SacoError(f"The plug-in {file} is missing.")
    options = options or {}
    return Plugin(file, options, execute_plugin_file(file, options))


def execute_plugin_file(file: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Execute `file` and return its namespace. The paths in `options` are recorded as read by the job."""
    if not _preloaded_module_names:
        _preloaded_module_names.update(sys.modules)
    _unload_user_modules()
    context = get_job_context()
    context.exit_stack.callback(_unload_user_modules)
    context.files_read.update(_find_paths(options, file.parent))

    import_directories = [str(file.parent.absolute()), str(Path.cwd())]
    sys.path[:] = [*import_directories, *(entry for entry in sys.path if entry not in import_directories)]
    sys.dont_write_bytecode = True  # the bytecode cache misses a second edit within one second
    invalidate_caches()

    # The module stays in sys.modules, where dataclasses look it up.
    module = sys.modules[_PLUGIN_MODULE_NAME] = ModuleType(_PLUGIN_MODULE_NAME)
    module.__file__ = str(file)
    try:
        exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        location = f"{file}, line {frames[-1].lineno}" if frames else file
        raise SacoError(f"The plug-in {location} does not load: {type(error).__name__}: {error}") from error
    return vars(module)


def get_or_create_cached(file: Path, purpose: str, create: Callable[[], Value]) -> Value:
    """Return the result of `create`, cached by `file` and `purpose` until a file that `create` read changes.

    Those files are recorded as read by the calling job, on a cache hit too.
    """
    key = (str(file.absolute()), purpose)
    if key not in _cache or _cache[key].is_stale():
        with open_job_context() as context:
            value = create()
        _cache[key] = _CacheEntry(value, {path: compute_digest(path) for path in (file, *context.files_read)})
    get_job_context().files_read.update(_cache[key].digests)
    return _cache[key].value


def describe_error(error: BaseException) -> str:
    """Return the message for the user. An unexpected exception gets its type, and the plug-in's line that led to it."""
    if isinstance(error, SacoError):
        return str(error)
    message = f"{type(error).__name__}: {error}"
    location = locate_plugin_error(error)
    return f"The plug-in code in {location} raised {message}" if location else message


def locate_plugin_error(error: BaseException) -> str | None:
    """Return the innermost line of user code in the traceback of `error`, or None if no plug-in is in the traceback."""
    library_directories = _resolve_library_directories()
    location = None
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        file = Path(frame.f_code.co_filename)
        if not file.is_file():
            continue
        is_plugin = frame.f_globals.get("__name__") == _PLUGIN_MODULE_NAME
        if is_plugin or (location and not _is_inside(file, library_directories)):
            location = f"{_make_relative(file)}, line {line_number}"
    return location


def _unload_user_modules() -> None:
    """Record the user modules that plug-ins imported as read, and remove them from `sys.modules`.

    The next plug-in may import another module of the same name, and the next job a newer version.
    """
    new_names = sys.modules.keys() - _preloaded_module_names - {_PLUGIN_MODULE_NAME}
    for name, path in _find_user_modules(new_names).items():
        if path.is_file():
            get_job_context().files_read.add(_make_relative(path))
        if path.is_dir() or path.suffix == ".py":  # compiled modules cannot be loaded twice
            del sys.modules[name]


def _find_user_modules(module_names: Set[str]) -> dict[str, Path]:
    """Return the path of each of these modules that is not part of Python, an installed package or SaCo."""
    library_directories = _resolve_library_directories()
    paths = {}
    for name in module_names:
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        # A namespace package has directories and no file.
        location = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
        if not isinstance(location, str):
            continue
        path = Path(location)
        if path.is_absolute() and not _is_inside(path, library_directories):
            paths[name] = path
    return paths


def _find_paths(value: Any, plugin_directory: Path) -> Iterator[Path]:
    """Yield the paths that the strings in `value` can denote, relative to the working or the plug-in's directory."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _find_paths(item, plugin_directory)
    elif isinstance(value, str) and len(value) <= _MAX_PATH_LENGTH and value.isprintable():
        literal_path = Path(value).expanduser() if value.startswith("~/") else Path(value)
        for path in {literal_path, plugin_directory / value}:
            contains_study = Path.cwd().is_relative_to(path.resolve())
            has_file_extension = path.suffix[1:].isalpha()  # such a file may be created later
            if (path.exists() or has_file_extension) and not contains_study:
                yield path


def _resolve_library_directories() -> list[Path]:
    return [Path(directory).resolve() for directory in _LIBRARY_DIRECTORIES]


def _is_inside(path: Path, directories: list[Path]) -> bool:
    return any(map(path.resolve().is_relative_to, directories))


def _make_relative(path: Path) -> Path:
    """Return `path` relative to the working directory if it is inside it, so that the directory can be moved."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
