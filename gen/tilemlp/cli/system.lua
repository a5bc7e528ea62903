-- Files and processes. Plain Lua has no folders, so those go through POSIX tools.
local system = {}

-- The interpreter raises an error that ends in this when the user presses Ctrl-C.
system.INTERRUPTED = "interrupted!"

--- Ends the command with a message and no traceback.
---@param message string?
function system.fail(message)
  error({ message = message }, 0)
end

--- `assert`, for a problem that is the user's and not ours.
---@generic T
---@param value T?
---@param problem? string
---@return T
function system.expect(value, problem)
  if value == nil then
    system.fail(problem)
  end
  return value
end

---@param words string[]
---@return string
local function shell_line(words)
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = "'" .. word:gsub("'", "'\\''") .. "'"
  end
  return table.concat(quoted, " ")
end

--- Runs a command on our own terminal.
---@param words string[]
---@return boolean succeeded
function system.run(words)
  io.stdout:flush()
  -- While it waits for a command, this process ignores Ctrl-C, so the shell reports one.
  local status, _, code = os.execute("trap 'exit 130' INT; " .. shell_line(words)) --[[@as any]]
  if status == 130 * 256 or code == 130 then
    error(system.INTERRUPTED, 0)
  end
  return status == true or status == 0
end

--- Starts a command, and gives the pipe from its output.
---@param words string[]
---@return file*
function system.start(words)
  return (assert(io.popen("exec " .. shell_line(words))))
end

--- Runs commands side by side, and gathers all that each prints.
---@param commands string[][]
---@return { succeeded: boolean, output: string }[]
function system.capture_all(commands)
  local pipes, outcomes = {}, {}
  for i, words in ipairs(commands) do
    -- LuaJIT does not report a pipe's exit status, so the shell prints it.
    pipes[i] = assert(io.popen(shell_line(words) .. ' 2>&1; printf "\\n%s" $?'))
  end
  for i, pipe in ipairs(pipes) do
    local output, status = (pipe:read("*a") or ""):match("^(.*)\n(%d+)$")
    pipe:close()
    outcomes[i] = { succeeded = status == "0", output = (output or ""):gsub("\n$", "") }
  end
  return outcomes
end

--- Runs a command and gathers all that it prints.
---@param words string[]
---@return boolean succeeded
---@return string output
function system.capture(words)
  local outcome = system.capture_all({ words })[1]
  return outcome.succeeded, outcome.output
end

--- Runs a command that has to work, and gives its output.
---@param words string[]
---@return string
function system.must(words)
  local ok, output = system.capture(words)
  if not ok then
    system.fail(output)
  end
  return output
end

---@param path string
---@param limit? integer the most bytes to read
---@return string? contents
---@return string? problem
function system.read(path, limit)
  local file, problem = io.open(path, "rb")
  if not file then
    return nil, problem
  end
  local contents, read_problem = file:read(limit or "*a")
  file:close()
  if read_problem then
    return nil, path .. ": " .. read_problem
  end
  return contents or ""
end

---@param path string
---@param contents string
---@return string? problem the system's words for it, without the path
function system.write(path, contents)
  local file, problem = io.open(path, "wb")
  if not file then
    return tostring(problem):sub(#path + 3)
  end
  local _, write_problem = file:write(contents)
  local _, close_problem = file:close()
  return write_problem or close_problem
end

--- Whether anything has this name, even a broken link. Renaming it to itself changes nothing and
--- is quick, but on a read-only file system that fails alike for every name.
---@param path string
---@return boolean
function system.exists(path)
  local ENOENT = 2
  local ok, _, code = os.rename(path, path)
  if ok or code == ENOENT then
    return ok == true
  end
  return (system.capture({ "sh", "-c", '[ -e "$0" ] || [ -L "$0" ]', path }))
end

---@param path string
---@return boolean
function system.is_folder(path)
  local file = io.open(path .. "/.")
  return file ~= nil and file:close() == true
end

--- Calls `action`, then `clean_up` whether or not it failed.
---@param action fun()
---@param clean_up fun(succeeded: boolean)
function system.finally(action, clean_up)
  local ok, problem = pcall(action)
  clean_up(ok)
  if not ok then
    error(problem, 0)
  end
end

--- The templates and the runtime of the installation at `root`.
---@param root string
---@return table<string, string>
function system.read_sources(root)
  local sources = {}
  local find = 'cd "$0" && find -L templates runtime -type f'
  for path in system.must({ "sh", "-c", find, root }):gmatch("[^\n]+") do
    sources[path] = system.read(root .. "/" .. path)
  end
  return sources
end

return system
