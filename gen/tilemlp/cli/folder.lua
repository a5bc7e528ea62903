-- A bundle on disk. Its manifest lists what the generator wrote, with a hash of each file; nothing
-- else in the folder is ever changed.
local system = require("tilemlp.cli.system")
local text = require("tilemlp.text")

local folder = {}

local MANIFEST = "tilemlp.manifest"
local HEADING = "# The files that tilemlp wrote here. It changes no others.\n"
local NO_CHECK = "without its self-check"

--- Git may change line ends on checkout, which is not an edit.
---@param contents string
---@return string
local function unix(contents)
  return contents:find("\r", 1, true) and contents:gsub("\r\n", "\n") or contents
end

---@class tilemlp.Manifest
---@field target? string
---@field no_check boolean whether the bundle was made without its self-check
---@field hashes table<string, string>

---@param path string
---@return tilemlp.Manifest
function folder.manifest(path)
  local contents, hashes = unix(system.read(path .. "/" .. MANIFEST) or ""), {}
  for hash, file in contents:gmatch("\n(%x+)  ([%w_][%w_./-]*)") do
    if not file:find("..", 1, true) then
      hashes[file] = hash
    end
  end
  local no_check = contents:find("\n" .. NO_CHECK .. "\n", 1, true) ~= nil
  return { target = contents:match("\ntarget (%a+)\n"), no_check = no_check, hashes = hashes }
end

---@param files table<string, string>
---@param target string
---@param no_check? boolean
---@return string
local function manifest_text(files, target, no_check)
  local lines = { HEADING .. "target " .. target, no_check and NO_CHECK or nil }
  for _, file in ipairs(text.sorted_keys(files)) do
    lines[#lines + 1] = text.hash(unix(files[file])) .. "  " .. file
  end
  return table.concat(lines, "\n") .. "\n"
end

---@class tilemlp.Change
---@field file string
---@field contents? string nil to remove the file
---@field state "missing"|"outdated"|"obsolete"|"edited"|"foreign"

--- What it takes to turn the folder at `path` into `files`; the manifest comes last.
---@param path string
---@param files table<string, string>
---@param target string
---@param no_check? boolean
---@return tilemlp.Change[]
function folder.changes(path, files, target, no_check)
  local changes, hashes = {}, folder.manifest(path).hashes
  local function is_ours(file, present)
    if file == MANIFEST then
      return unix(present):sub(1, #HEADING) == HEADING
    end
    return text.hash(unix(present)) == hashes[file]
  end
  local function compare(file, contents)
    local present, state = system.read(path .. "/" .. file), nil
    if not present then
      state = system.is_folder(path) and system.exists(path .. "/" .. file) and "foreign"
        or "missing"
    elseif unix(present) ~= unix(contents) then
      state = is_ours(file, present) and "outdated" or (hashes[file] and "edited" or "foreign")
    end
    changes[#changes + 1] = state and { file = file, contents = contents, state = state }
  end

  for _, file in ipairs(text.sorted_keys(files)) do
    compare(file, files[file])
  end
  for _, file in ipairs(text.sorted_keys(hashes)) do
    local present = not files[file] and system.read(path .. "/" .. file)
    if present and is_ours(file, present) then
      changes[#changes + 1] = { file = file, state = "obsolete" }
    end
  end
  compare(MANIFEST, manifest_text(files, target, no_check))
  return changes
end

--- Makes all the changes or none: new files are written aside, then swapped in by renames that
--- are undone if one fails.
---@param path string
---@param changes tilemlp.Change[]
function folder.apply(path, changes)
  if #changes == 0 then
    return
  end
  local function refuse(problem)
    local advice = "\nNothing was written. Make room or permission there, or choose another -o."
    system.fail("cannot update " .. path .. ": " .. problem:gsub("^.*: ", "") .. advice)
  end
  local function must(words)
    local ok, output = system.capture(words)
    return ok and output or refuse(output)
  end
  local mkdir, renames = { "mkdir", "-p", "--", path }, {}
  for _, change in ipairs(changes) do
    mkdir[#mkdir + 1] = (path .. "/" .. change.file):match("^(.*)/")
  end
  must(mkdir)
  local staging = must({ "mktemp", "-d", "--", path .. "/.tilemlp.XXXXXX" })

  local function rename(from, to)
    local ok, problem = os.rename(from, to)
    if not ok then
      system.fail("cannot update " .. path .. ": " .. problem)
    end
    renames[#renames + 1] = { from = from, to = to }
  end
  system.finally(function()
    for i, change in ipairs(changes) do
      local problem = change.contents and system.write(staging .. "/new" .. i, change.contents)
      if problem then
        refuse(problem)
      end
    end
    for i, change in ipairs(changes) do
      if change.state ~= "missing" then
        rename(path .. "/" .. change.file, staging .. "/old" .. i)
      end
      if change.contents then
        rename(staging .. "/new" .. i, path .. "/" .. change.file)
      end
    end
  end, function(succeeded)
    for i = succeeded and 0 or #renames, 1, -1 do
      os.rename(renames[i].to, renames[i].from)
    end
    system.capture({ "rm", "-rf", "--", staging })
  end)
end

return folder
