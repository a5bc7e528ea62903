-- From what the command line calls SPEC to the file that it stands for, or else to the reason why
-- there is none.
local system = require("tilemlp.cli.system")
local text = require("tilemlp.text")

local HUB_ADVICE = "tilemlp downloads nothing. For a model on the Hugging Face Hub, run\n"
  .. "  hf download %s config.json --local-dir DIR\nand give DIR."
local WEIGHT_ENDINGS = { bin = true, gguf = true, pt = true, pth = true, safetensors = true }

--- The paths that `find` lists for its arguments, in order.
---@param ... string
---@return string[]
local function find(...)
  local _, listing = system.capture({ "sh", "-c", 'find -L "$@" 2>/dev/null', "find", ... })
  local paths = {}
  for path in listing:gmatch("[^\n]+") do
    paths[#paths + 1] = path
  end
  table.sort(paths)
  return paths
end

--- An adapter holds only changes to another model, and its config has none of that model's sizes.
---@param path string as the user gave it
---@param config string the path of its adapter_config.json
local function refuse_adapter(path, config)
  local base = (system.read(config, 65536) or ""):match('"base_model_name_or_path"%s*:%s*"([^"]+)"')
  local named = base and ", which is " .. text.printable(base, 200) or ""
  system.fail(path .. ": is a PEFT adapter, not a model; give its base model's folder" .. named)
end

--- In the Hub's cache a model's folder, models--ORG--NAME, has a snapshot for each revision.
---@param folder string
---@return string? snapshot that of the main branch, or the only one
local function cached_snapshot(folder)
  local main = (system.read(folder .. "/refs/main", 100) or ""):match("^%x+")
  if main and system.is_folder(folder .. "/snapshots/" .. main) then
    return folder .. "/snapshots/" .. main
  end
  local snapshots = find(folder .. "/snapshots", "-mindepth", "1", "-maxdepth", "1", "-type", "d")
  return #snapshots == 1 and snapshots[1] or nil
end

---@param folder string
---@return string config
local function config_in(folder)
  local config = folder .. "/config.json"
  if system.exists(config) then
    return config
  elseif system.exists(folder .. "/adapter_config.json") then
    refuse_adapter(folder, folder .. "/adapter_config.json")
  end
  local snapshot = cached_snapshot(folder)
  if snapshot then
    return config_in(snapshot)
  end
  local lines = { config .. ": No such file. A folder must be a model's, with its config.json." }
  local others = find(folder .. "/", "-maxdepth", "3", "-name", "config.json")
  for i = 1, math.min(#others, 8) do
    lines[i + 1] = (i == 1 and "Did you mean " or "          or ") .. others[i] .. "?"
  end
  return system.expect(nil, table.concat(lines, "\n")) --[[@as string]]
end

---@param name string
---@param root string
local function refuse_name(name, root)
  local names = find(root .. "/specs", "-name", "*.lua")
  for i, path in ipairs(names) do
    names[i] = path:match("([^/]*)%.lua$")
  end
  local advice = text.suggest(text.nearest(name, names))
  local others = "\nThe shipped specs are " .. table.concat(names, ", ") .. "."
  local hub = advice == "" and "\n" .. HUB_ADVICE:format(name) or ""
  system.fail(name .. ": no such file, folder or shipped spec" .. advice .. others .. hub)
end

--- Says what a path that does not exist was probably meant as, if it was not meant as a path.
---@param path string
---@param root string
local function refuse_missing(path, root)
  local in_url = path:match("^https?://[%w.]*huggingface%.co/([%w_.-]+/[%w_.-]+)")
  local owner = path:match("^(%w[%w_.-]*)/[%w_.-]+$")
  if not in_url and (path:find("%.lua$") or path:find("%.json$")) then
    return
  elseif in_url or (owner and not system.is_folder(owner)) then
    local cause = ": no such file or folder, and it looks like a Hub id. "
    system.fail(path .. cause .. HUB_ADVICE:format(in_url or path))
  elseif path:find("^[%w_][%w_.-]*$") then
    refuse_name(path, root)
  end
end

---@param path string SPEC, as given
---@param root string the installation's folder
---@return string file
return function(path, root)
  local shipped = root .. "/specs/" .. path .. ".lua"
  local is_bundle = system.read(path .. "/tilemlp.manifest", 0) ~= nil
  if
    path:find("^[%w_]+$")
    and system.exists(shipped)
    and (is_bundle or not system.exists(path))
  then
    return shipped
  elseif path ~= "" and system.is_folder(path) then
    return config_in((path:gsub("^%-", "./-"):gsub("/*$", "", 1)))
  elseif not system.exists(path) then
    refuse_missing(path, root)
  elseif ("/" .. path):find("/adapter_config%.json$") then
    refuse_adapter(path, path)
  elseif WEIGHT_ENDINGS[path:match("%.(%a+)$")] then
    system.fail(path .. ": is a file of weights; give the model's config.json, or its folder")
  end
  return path
end
