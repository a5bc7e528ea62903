-- What the generator's tests share. They run from the repository's root.
package.path = "gen/?.lua;gen/?/init.lua;" .. package.path

local assert = require("luassert")
local json = require("dkjson")

local support = {}

function support.quote(word)
  return "'" .. word:gsub("'", "'\\''") .. "'"
end

-- Runs a shell line. Gives its status, and its output with standard error.
function support.shell(line)
  local pipe = io.popen("(unset MAKEFLAGS; " .. line .. ') 2>&1; printf "\\n%s" $?')
  local output, status = pipe:read("*a"):match("^(.*)\n(%d+)$")
  pipe:close()
  return tonumber(status), output
end

function support.succeeds(line)
  local status, output = support.shell(line)
  assert.equal(0, status, line .. "\n" .. output)
  return output
end

function support.contains(output, ...)
  for _, wanted in ipairs({ ... }) do
    assert.truthy(output:find(wanted, 1, true), "no " .. wanted .. " in:\n" .. output)
  end
end

-- The line must fail without a traceback, and say each of the given things.
function support.fails(line, ...)
  local status, output = support.shell(line)
  assert.not_equal(0, status, line .. "\n" .. output)
  assert.falsy(output:find("traceback"), output)
  support.contains(output, ...)
  return output
end

function support.has(command)
  return support.shell("command -v " .. command) == 0
end

support.root = support.succeeds("pwd"):gsub("\n$", "")
support.tilemlp = support.quote(support.root .. "/bin/tilemlp")

-- A temporary folder that commands run in. Within them, `tilemlp` is this checkout's.
local Scratch = {}
Scratch.__index = Scratch

function support.scratch()
  return setmetatable({ path = support.succeeds("mktemp -d"):gsub("\n$", "") }, Scratch)
end

function Scratch:line(line)
  local path = "PATH=" .. support.quote(support.root .. "/bin") .. ':"$PATH"'
  return "cd " .. support.quote(self.path) .. "; export " .. path .. "; " .. line
end

function Scratch:succeeds(line)
  return support.succeeds(self:line(line))
end

function Scratch:fails(line, ...)
  return support.fails(self:line(line), ...)
end

function Scratch:write(name, contents)
  local file = assert(io.open(self.path .. "/" .. name, "wb"))
  file:write(contents)
  file:close()
end

function Scratch:read(name)
  local file = io.open(self.path .. "/" .. name, "rb")
  local contents = file and file:read("*a")
  return file and file:close() and contents
end

function Scratch:explain(arguments)
  return json.decode(self:succeeds("tilemlp explain --json " .. arguments .. " 2>/dev/null"))
end

function Scratch:remove()
  support.succeeds("rm -rf " .. support.quote(self.path))
end

-- A small valid spec's text; `extra` adds keys, and a later key wins.
function support.spec(extra)
  local keys = 'name = "mlp", hidden = 16, intermediate = 24, activation = "silu",'
  return "return {\n" .. keys .. "\n" .. (extra or "") .. "\n}\n"
end

-- The compiler needs LuaJIT or Lua 5.4, and Debian's busted may start on Lua 5.1.
if _VERSION == "Lua 5.1" and not package.loaded.jit then
  error("run these tests with `busted --lua=luajit tests/gen`", 0)
end

return support
