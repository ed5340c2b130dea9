"""The digest of the code and values behind a class or a function."""

import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch

import memops
from memops import sources

from .fingerprints import fingerprint

_PLAIN = (type(None), bool, int, float, complex, str, bytes, Path, enum.Enum, torch.dtype)
_BOOKKEEPING = ("__doc__", "__module__", "__firstlineno__", "__static_attributes__", "__slotnames__", "__annotations__")


class Code:
    """All that a class, function or instance runs on.

    Code in a module counts by its file, and by the files that it imports. Code in a script or a notebook has no
    such file, so it counts by its bytecode and the globals that it names. Either may also hold values that no file
    shows: class attributes, and variables captured by a closure.
    """

    def __init__(self, *things: Any) -> None:
        self._modules: dict[str, types.ModuleType] = {}
        self._libraries: set[Path] = set()
        self._seen: dict[int, Any] = {}
        values = [self._describe(thing, mutable=True) for thing in things]
        self.files = sources.digests(self._modules.values())
        self.files |= {folder: sources.digest_on_disk(folder) for folder in self._libraries}
        self.digest = fingerprint(values, sorted(self.files.values()))

    @property
    def own_files(self) -> dict[str, str]:
        """The digests of the files that are not memops's, by path."""
        return {str(path): digest for path, digest in sorted(self.files.items()) if not sources.is_ours(path)}

    def _is_followed(self, module_name: str) -> bool:
        """Notes the module, and says whether what it defines may hold values that its file does not show."""
        module = sys.modules.get(module_name)
        if (path := sources.file_of(module)) is None:
            return module_name == "__main__" or module is None
        is_first = not self._modules and len(self._seen) <= 1  # an installed plugin, and not a library that it uses
        if sources.is_installed(path) and not is_first:
            return False
        own_packages = {name.partition(".")[0] for name in self._modules}
        is_foreign = not is_first and module_name.partition(".")[0] not in own_packages
        if is_foreign and (library := sources.cloned_library(module_name)):
            self._libraries.add(library)
            return False
        assert module is not None
        self._modules[module_name] = module
        return not sources.is_ours(path)

    def _describe(self, value: Any, mutable: bool) -> Any:
        """A JSON value. Lists and dicts count only where `mutable`, since elsewhere they are logs and caches."""
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().flatten().view(torch.uint8)
            return [list(value.shape), hashlib.sha256(flat.numpy().tobytes()).hexdigest()]
        if isinstance(value, np.ndarray | np.generic):
            return [list(value.shape), hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, list | set | dict) and not mutable:
            return None
        if isinstance(value, tuple | list):
            return [self._describe(item, mutable) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(str(self._describe(item, mutable)) for item in value)
        if id(value) in self._seen:
            return "again"
        self._seen[id(value)] = value
        return self._describe_object(value, mutable)

    def _describe_object(self, value: Any, mutable: bool) -> Any:
        if isinstance(value, Mapping):
            return [[str(key), self._describe(value[key], mutable)] for key in sorted(value, key=str)]
        if isinstance(value, types.ModuleType):
            self._is_followed(value.__name__)
            return None
        if isinstance(value, type):
            return [self._describe_class(cls) for cls in value.__mro__ if self._is_followed(cls.__module__)]
        if isinstance(value, types.FunctionType):
            return self._describe_function(value)
        if isinstance(value, staticmethod | classmethod | types.MethodType):
            return self._describe(value.__func__, mutable)
        if isinstance(value, property):
            return self._describe(value.fget, mutable)
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, value.keywords), mutable)
        if hasattr(value, "__wrapped__"):
            return self._describe(value.__wrapped__, mutable)
        fields = attrs.asdict(value, recurse=False) if attrs.has(type(value)) else getattr(value, "__dict__", {})
        return [self._describe(type(value), mutable), self._describe(fields, mutable)]

    def _describe_class(self, cls: type) -> Any:
        members = {
            name: member
            for name, member in vars(cls).items()
            if name not in _BOOKKEEPING and not name.startswith("_abc")
            if not name.startswith("__") or (isinstance(member, types.FunctionType) and not attrs.has(cls))
        }
        in_script = sources.file_of(sys.modules.get(cls.__module__)) is None
        described = [[name, self._describe(members[name], mutable=in_script)] for name in sorted(members)]
        return [sources.digest_at_definition(cls), described]

    def _describe_function(self, function: types.FunctionType) -> Any:
        if not self._is_followed(function.__module__ or ""):
            return self._describe(getattr(function, "__wrapped__", None), mutable=False)
        in_script = sources.file_of(sys.modules.get(function.__module__)) is None
        captured = tuple(_content(cell) for cell in function.__closure__ or ())
        keywords = tuple(sorted((function.__kwdefaults__ or {}).items()))
        held = self._describe((captured, function.__defaults__, keywords), mutable=in_script)
        if not in_script:
            return held
        codes = list(_nested(function.__code__))
        named = {name: function.__globals__[name] for c in codes for name in c.co_names if name in function.__globals__}
        if any(value is memops for value in named.values()):  # `memops.prune` leads to the file that defines it
            exported = {name for code in codes for name in code.co_names}.intersection(memops.__all__)
            named |= {f"memops.{name}": getattr(memops, name) for name in exported}
        constants = tuple(
            constant
            for code in codes
            for constant in code.co_consts
            if not isinstance(constant, types.CodeType) and (constant is None or constant != function.__doc__)
        )
        bytecode = [[code.co_code.hex(), code.co_names] for code in codes]
        return [held, bytecode, self._describe(constants, mutable=True), self._describe(named, mutable=True)]


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has not been assigned yet
        return None


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
