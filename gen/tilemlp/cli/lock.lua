-- Lets generators that share a folder take turns. Lua cannot lock a file, so a child process holds
-- the lock, and ends when its pipe is closed: by us, or by our death.
local system = require("tilemlp.cli.system")

-- The holder removes the file, so whoever gets the lock must check that its file is still there.
-- `yes` then waits on the full pipe. In a read-only folder, or on a file system without locks, the
-- caller goes on unlocked.
local HOLD = [[
exec 2>/dev/null; trap '' INT HUP TERM
while exec 9>>"$0" && flock 9 && ! [ "$0" -ef /dev/fd/9 ]; do :; done
yes; rm -f -- "$0"]]

--- Calls `action` while no other generator is in the folder at `path`, which it makes if need be.
---@param path string
---@param action fun()
return function(path, action)
  if system.exists(path) and not system.is_folder(path) then
    system.fail(path .. ": is not a folder; choose another -o")
  end
  local made, problem = system.capture({ "mkdir", "-p", "--", path })
  if not made then
    system.fail(problem .. "\nChoose a folder that you can write to, with -o.")
  end
  local holder = system.start({ "sh", "-c", HOLD, path .. "/.tilemlp.lock" })
  local _ = holder:read(1) -- the first byte comes once the lock is ours
  system.finally(action, function()
    holder:close()
  end)
end
