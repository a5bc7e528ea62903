"""What a module's forward was made of when it was examined, so that a change can be noticed.

The premises are the values that its code names: methods, attributes, children, the entries of a
config, globals and closures, and the same again for the functions that it calls.
"""

import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from tilemlp._patching.structure import linear_sizes

Path = tuple[str, ...]  # names of attributes, each of the one before

_SCALARS = (int, float, str, type(None))
_FUNCTIONS = (FunctionType, BuiltinFunctionType)
_OF_EVERY_MODULE = frozenset([*dir(nn.Module()), "_old_forward"])
_LONGEST_PATH = 8
_MOST_FUNCTIONS = 32
_MOST_ITEMS = 256


class _Globals:
    """Those of a function whose module cannot be found, as attributes."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.__dict__ = table


class _Children:
    """Equal to a module's table of children while that has the same names."""

    def __init__(self, module: nn.Module) -> None:
        self.names = list(module._modules)

    def __eq__(self, table: Any) -> bool:
        return list(table) == self.names


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _copied(value: Any, depth: int = 3) -> Any:
    if depth and isinstance(value, dict):
        return {key: _copied(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list):
        return [_copied(item, depth - 1) for item in value]
    return set(value) if isinstance(value, set) else value


def _is_library(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


class _Search:
    """A path starts from a root, which is None for the module itself."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.names: set[str] = set()
        self.optional_names: set[str] = set()  # given as text, perhaps to getattr or hasattr
        known = -1
        while len(self.names) > known:  # a function found late may name more of what came before
            known = len(self.names)
            self.found: dict[Any, dict[Path, Any]] = {}
            self.absent: list[tuple[Path, str]] = []
            self._functions: set[FunctionType] = set()
            self._follow(forward)
            self._visit(None, (), module, ())

    def _note(self, root: Any, path: Path, value: Any) -> None:
        self.found.setdefault(root, {})[path] = value

    def _follow(self, function: Any) -> None:
        is_new = isinstance(function, FunctionType) and function not in self._functions
        if not is_new or len(self._functions) >= _MOST_FUNCTIONS:
            return
        self._functions.add(function)
        codes = list(_codes(function.__code__))
        names = {name for code in codes for name in code.co_names}
        if names & {"getattr", "hasattr"}:
            texts = [one for code in codes for one in code.co_consts if isinstance(one, str)]
            self.optional_names.update(filter(str.isidentifier, texts))
        self.names |= names | self.optional_names

        self._note(function, ("__code__",), function.__code__)
        home: Any = sys.modules.get(function.__globals__.get("__name__", ""))
        if getattr(home, "__dict__", None) is not function.__globals__:
            home = _Globals(function.__globals__)
        for name in sorted(names & function.__globals__.keys()):
            self._visit(home, (name,), function.__globals__[name], ())
        for cell in function.__closure__ or ():
            holder = _Globals({"cell": cell})  # a cell cannot be a key
            self._visit_attribute(holder, ("cell",), cell, "cell_contents", ())

    def _visit_attribute(self, root: Any, path: Path, owner: Any, name: str, above: Any) -> None:
        try:
            value = getattr(owner, name)
        except Exception:  # a stranger's property may raise anything
            if root is None and name in self.optional_names:
                self.absent.append((path, name))
            return
        if isinstance(member := getattr(type(owner), name, None), property):
            self._follow(member.fget)
        self._visit(root, (*path, name), value, above)

    def _visit(self, root: Any, path: Path, value: Any, above: tuple[int, ...]) -> None:
        if isinstance(value, Tensor) or id(value) in above or len(path) > _LONGEST_PATH:
            return
        if isinstance(value, MethodType):
            self._visit(root, (*path, "__func__"), value.__func__, above)
        elif isinstance(value, (*_SCALARS, *_FUNCTIONS, functools.partial)):
            self._note(root, path, value)
            function: Any = value
            if isinstance(value, functools.partial):
                function = value.func
                self._visit(root, (*path, "keywords"), value.keywords, above)
            if isinstance(function, FunctionType) and not _is_library(function):
                self._follow(function)
        elif isinstance(value, dict | list | set | tuple):
            if len(value) <= _MOST_ITEMS:
                self._note(root, path, _copied(value))
                if root is None:
                    self._visit_items(value, (*above, id(value)))
        elif not (path and isinstance(value, nn.Module) and linear_sizes(value)):
            for name in self._attributes(root, path, value):
                self._visit_attribute(root, path, value, name, (*above, id(value)))

    def _visit_items(self, container: Any, above: tuple[int, ...]) -> None:
        """No path of attributes leads to an item, so each is a root of its own."""
        for item in container.values() if isinstance(container, dict) else container:
            if not isinstance(item, _SCALARS):
                self._visit(_Globals({"item": item}), ("item",), item, above)

    def _visit_bases(self, kind: type) -> None:
        """The methods that `super()` may find."""
        for base in kind.__mro__[1:]:
            for name in sorted(self.names & vars(base).keys()):
                method = vars(base)[name]
                if isinstance(method, FunctionType) and not _is_library(method):
                    self._visit(base, (name,), method, ())

    def _attributes(self, root: Any, path: Path, owner: Any) -> list[str]:
        if isinstance(owner, ModuleType):  # whose other attributes may be imported when read
            return sorted(self.names & vars(owner).keys()) if len(path) < 3 else []
        if not isinstance(owner, nn.Module):
            if not isinstance(owner, type):
                self._note(root, (*path, "__class__"), type(owner))
            return sorted(name for name in self.names if not name.startswith("__"))
        if isinstance(owner, ScriptModule):  # whose code cannot change
            self._note(root, path, owner)
            return []
        self._note(root, (*path, "__class__", "forward"), type(owner).forward)
        self._note(root, (*path, "_modules"), _Children(owner))
        if type(owner) is nn.Dropout:  # its rate is read at each call
            return []
        if path:
            self._follow(type(owner).forward)
        if "super" in self.names:
            self._visit_bases(type(owner))
        computed = set(getattr(owner, "parametrizations", ()))  # tensors, which reading would make
        return sorted((self.names - _OF_EVERY_MODULE - computed) | owner._modules.keys())


def _at(start: Any, path: Path) -> Any:
    for name in path:
        if name == "__func__" and isinstance(start, MethodType):
            start = start.__func__  # torch.compile would give getattr's default
        else:
            start = getattr(start, name, None)
    return start


def _is_equal(present: Any, expected: Any) -> bool:
    try:
        return [present] == [expected]
    except Exception:  # it holds a tensor or an array now
        return False


def _without(values: dict[Path, Any], ignored: Collection[Path]) -> dict[Path, Any]:
    """Neither those paths, nor what lies beneath one that is a single name."""
    return {
        path: value
        for path, value in values.items()
        if path not in ignored and path[:1] not in ignored
    }


def _readings(found: dict[Any, dict[Path, Any]], children: Collection[str]) -> list[Any]:
    """Each is a root, perhaps a child of it, what reads many values there, and what they were.

    A child is slow to find as an attribute, so it is found once for all that lies beneath it.
    """
    groups: dict[tuple[Any, str | None], dict[str, Any]] = {}
    for root, values in found.items():
        for path, value in values.items():
            child = path[0] if root is None and len(path) > 1 and path[0] in children else None
            groups.setdefault((root, child), {})[".".join(path[1:] if child else path)] = value
    return [
        (root, child, operator.attrgetter(*values), operator.itemgetter(*values)(values))
        for (root, child), values in groups.items()
    ]


class Premises:
    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], ignored: Collection[Path] = ()
    ) -> None:
        search = _Search(module, forward)
        self._found = {
            root: kept
            for root, values in search.found.items()
            if (kept := _without(values, ignored))
        }
        self._absent = tuple(search.absent)
        self._readings = _readings(self._found, module._modules)
        self._traceable = tuple(
            (root, path, len(value.names) if isinstance(value, _Children) else value)
            for root, values in self._found.items()
            for path, value in values.items()
            if root is None or isinstance(root, ModuleType | type)
            if isinstance(value, (*_SCALARS, *_FUNCTIONS, _Children))
        )

    def _are_still_absent(self, module: nn.Module) -> bool:
        for path, name in self._absent:  # noqa: SIM110 (a generator costs more than the loop)
            if hasattr(_at(module, path), name):
                return False
        return True

    def hold(self, module: nn.Module) -> bool:
        try:
            for root, child, read, expected in self._readings:
                start = module if root is None else root
                if read(getattr(start, child) if child else start) != expected:
                    return False
        except Exception:  # an attribute is gone, or is now something that cannot be compared
            return False
        return self._are_still_absent(module)

    def changed(self, module: nn.Module) -> frozenset[Path]:
        return frozenset(
            path
            for root, values in self._found.items()
            for path, value in values.items()
            if not _is_equal(_at(module if root is None else root, path), value)
        )

    def hold_when_compiled(self, module: nn.Module) -> bool:
        """The part that torch.compile can follow, and turn into guards that like modules share."""
        for root, path, expected in self._traceable:
            present = _at(module if root is None else root, path)
            if path[-1] == "_modules":
                present = len(present)
            if isinstance(expected, (int, float, str)):
                if not isinstance(present, (int, float, str)) or present != expected:
                    return False
            elif present is not expected:
                return False
        return self._are_still_absent(module)
