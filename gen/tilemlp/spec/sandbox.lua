-- Runs a spec's code with nothing to reach and little to spend.
local text = require("tilemlp.text")
local trace = require("tilemlp.expression.trace")

local sandbox = {}

local MAX_SOURCE_BYTES = 64 * 1024
local MAX_INSTRUCTIONS = 200000
local MAX_SECONDS = 1

-- Checked at every instruction, and small, because one concatenation can multiply it by 200.
local MAX_KIB = 384

local CHUNK = "spec"
local jit = package.loaded.jit

---@class tilemlp.Problem
---@field message? string
---@field unknown_name? string in place of a message
---@field key? string
---@field line? integer
---@field origin? string the file or the option that it comes from

--- The line of the spec that is running.
---@return integer?
local function current_line()
  for level = 2, 12 do
    local frame = debug.getinfo(level, "Sl")
    if frame and frame.source == "=" .. CHUNK then
      return frame.currentline
    end
  end
end

---@param message any as Lua raised it
---@param line? integer
---@return tilemlp.Problem
local function to_problem(message, line)
  message = tostring(message):sub(1, 400)
  local stated_line, rest = message:match("^" .. CHUNK .. ":(%d+): (.*)")
  message = rest or message
  if message:find("^attempt to compare.*table") then
    message = trace.NO_BRANCHES
  elseif message:find("stack overflow") or message:find("too many %a+ levels") then
    message = "nested too deeply"
  end
  return { line = tonumber(stated_line) or line, message = text.printable(message, 200) }
end

--- A hook that removes itself before it stops the spec, lest it stop the error handler too.
---@return function
local function new_meter()
  local instructions, memory, start = 0, collectgarbage("count"), os.clock()
  local function stop(message)
    debug.sethook()
    error(message, 0)
  end
  return function()
    instructions = instructions + 1
    if collectgarbage("count") - memory > MAX_KIB then
      stop("uses more than " .. MAX_KIB .. " KiB of memory")
    elseif instructions > MAX_INSTRUCTIONS then
      stop("runs for more than " .. MAX_INSTRUCTIONS .. " instructions: an endless loop?")
    elseif instructions % 64 == 0 and os.clock() - start > MAX_SECONDS then
      stop("runs for more than a second")
    end
  end
end

--- Calls `action` within the limits.
---@param action fun(): any
---@return any result
---@return tilemlp.Problem? problem
function sandbox.call(action)
  local strings, hook, mask, count = getmetatable(""), debug.gethook()
  local methods, line = strings.__index, nil
  collectgarbage("stop")
  strings.__index = nil
  local ok, result = xpcall(function()
    debug.sethook(new_meter(), "", 1)
    local value = action()
    debug.sethook()
    return value
  end, function(message)
    debug.sethook()
    line = current_line()
    return message
  end)
  debug.sethook()
  if type(hook) == "function" then
    debug.sethook(hook, mask, count)
  end
  strings.__index = methods
  collectgarbage("restart")
  if ok then
    return result
  end
  return nil, to_problem(result, line)
end

--- For sizes. It has no slope, so a formula may not use it.
---@param name "floor"|"ceil"
---@return fun(value: any): number
local function rounding(name)
  return function(value)
    if type(value) ~= "number" then
      error("math." .. name .. " takes a plain number, and cannot be part of a formula", 0)
    end
    return math[name](value)
  end
end

--- Fresh tables, so that one spec cannot change what the next one sees.
---@return table
local function new_environment()
  local environment = { ipairs = ipairs, pi = math.pi }
  environment.math = { pi = math.pi, floor = rounding("floor"), ceil = rounding("ceil") }
  for name, value in pairs(trace.functions) do
    environment[name] = value
  end
  for _, name in ipairs({ "abs", "exp", "log", "max", "min", "sqrt", "tanh" }) do
    environment.math[name] = trace.functions[name]
  end
  return environment
end

--- Worded apart from the run, so that a spec does not pay for the search for a suggestion.
---@param name string
---@return string
function sandbox.describe_unknown(name)
  local meant = ({ ["true"] = "true", ["false"] = "false" })[name:lower()]
    or text.nearest(name, text.sorted_keys(new_environment()))
  local advice = meant and "; did you mean " .. meant .. "?"
    or "; text needs quotes, and a spec can call only the functions of a formula"
  return "unknown name " .. text.printable(name) .. advice
end

--- Runs Lua source and gives what it returns. Reading an unknown name, now or when one of its
--- functions is traced, adds to `problems` and gives nil, so that one run finds them all.
---@param source string
---@param problems tilemlp.Problem[]
---@return any result
---@return boolean finished
function sandbox.evaluate(source, problems)
  local function refuse(problem)
    problems[#problems + 1] = problem
    return nil, false
  end
  if #source > MAX_SOURCE_BYTES then
    return refuse({ message = "is larger than 64 KiB, the limit for a spec" })
  elseif source:find("^\27") then
    return refuse({ message = "starts with an escape byte, like bytecode; a spec must be text" })
  end
  local environment, seen = new_environment(), {}
  setmetatable(environment, {
    __index = function(_, name)
      if type(name) == "string" and not seen[name] then
        seen[name] = true
        problems[#problems + 1] = { line = current_line(), unknown_name = name }
      end
    end,
  })
  local chunk, syntax_error = load(text.normalize(source), "=" .. CHUNK, "t", environment)
  if not chunk then
    return refuse(to_problem(syntax_error))
  elseif jit then
    jit.off(chunk, true) -- compiled code never calls a hook
  end
  local before = #problems
  local result, problem = sandbox.call(chunk)
  if problem and #problems == before then
    return refuse(problem)
  end
  return result, not problem
end

return sandbox
