"""The Lua generator, run in this process through lupa."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilemlp import _forking
from tilemlp._building.c_locale import in_c_locale

_PACKAGE = Path(__file__).resolve().parents[1]

# A wheel carries gen/, templates/ and runtime/ inside the package; a checkout has them at its root.
ROOT = _PACKAGE / "_compiler" if (_PACKAGE / "_compiler").is_dir() else _PACKAGE.parents[1]

_START = """
local read = ...
-- This thread is in the C locale already, so the process's is left alone.
os.setlocale = function() return "C" end
table.insert(package.searchers, 2, function(name)
  local source = read(name)
  return source and assert(load(source, "@" .. name))
end)
local tilemlp = require("tilemlp")
return function(keys, settings)
  local spec, mistakes = tilemlp.load(keys, { origin = "tilemlp", set = settings })
  return spec, mistakes
end, function(spec, target, sources)
  local files, problem = tilemlp.generate(spec, target, sources)
  return files, problem
end
"""

_lock = _forking.Lock()


def _read_module(name: str) -> str | None:
    stem = ROOT / "gen" / name.replace(".", "/")
    for path in (stem.with_suffix(".lua"), stem / "init.lua"):
        if path.is_file():
            return path.read_text(encoding="utf-8")
    return None


@functools.cache
def _start() -> tuple[Any, Any, Any]:
    from lupa.lua54 import LuaRuntime

    lua = LuaRuntime(register_eval=False, register_builtins=False)
    return (lua, *lua.execute(_START, _read_module))


os.register_at_fork(after_in_child=_start.cache_clear)  # another thread may have been inside Lua


@in_c_locale()
def load(keys: Mapping[str, object]) -> Any:
    """The checked spec, as a Lua table. The activation may be the text of a Lua function."""
    with _lock.current:
        lua, load_spec, _ = _start()
        settings = lua.table_from([f"activation={keys['activation']}"])
        spec, mistakes = load_spec(lua.table_from(keys, recursive=True), settings)
    if spec is None:
        raise ValueError(mistakes.replace("--set: ", "tilemlp: "))
    return spec


@in_c_locale()
def generate(keys: Mapping[str, object], target: str) -> dict[str, str]:
    """A bundle's files, by path."""
    sources = {
        path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
        for folder in ("templates", "runtime")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".c", ".h", ".cu", ".cuh", ".in")
    }
    with _lock.current:
        lua, _, generate_files = _start()
        files, problem = generate_files(load(keys), target, lua.table_from(sources))
        if files is None:
            raise RuntimeError(f"tilemlp: {problem}")
        return dict(files.items())
