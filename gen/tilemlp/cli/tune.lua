-- `tilemlp tune`: builds a spec with several kernel configurations, and times each on the card.
local build = require("tilemlp.cli.build")
local kernel = require("tilemlp.kernel")
local system = require("tilemlp.cli.system")
local text = require("tilemlp.text")

-- An H100's power controller swings shorter timings by 5%; these repeat within about 0.2%.
local SECONDS = "2"
local LEAST_NOISE = 0.005

---@class tilemlp.Trial: tilemlp.Kernel
---@field path string its bundle
---@field milliseconds? number nil if its self-check failed

--- On a machine with several kinds of card, the self-check has the last word on the one in use.
local function require_hopper()
  local query = { "nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader" }
  local listed, cards = system.capture(query)
  local first = listed and cards:match("([^\n]+), %d+%.%d+")
  if os.getenv("CUDA_VISIBLE_DEVICES") == "" then
    system.fail("tune needs a Hopper GPU, but CUDA_VISIBLE_DEVICES hides every card")
  elseif not first then
    system.fail("tune needs a Hopper GPU, but nvidia-smi finds no card")
  elseif not cards:find(", 9%.0") then
    system.fail("nothing to tune: the fused kernels need a Hopper GPU, not this " .. first)
  elseif not build.has_nvcc() then
    system.fail("tune needs nvcc: put it on PATH, or set CUDA_HOME")
  end
end

---@param choice tilemlp.Kernel
---@return string
local function describe(choice)
  return ("band %d, width %d"):format(choice.band, choice.width)
end

--- Writes a bundle for each candidate, then builds them all at once.
---@param spec tilemlp.Spec
---@param path string
---@param arguments tilemlp.Arguments
---@return tilemlp.Trial[]
local function build_trials(spec, path, arguments)
  local trials, makes = {}, {}
  for i, choice in ipairs(kernel.candidates(spec)) do
    local bundle = ("%s/band%d-width%d"):format(path, choice.band, choice.width)
    local changes = { kernel = choice, sharding = "none", gather = "dtype" }
    local variant = setmetatable(changes, { __index = spec })
    build.write(build.changes(variant, "cuda", bundle, arguments), bundle, arguments)
    trials[i] = { band = choice.band, width = choice.width, path = bundle }
    makes[i] = build.make_command(bundle, "CUDA_ARCH=90a", "build/check")
  end
  print(("%s: building %d candidates, to time each for %s s"):format(spec.name, #trials, SECONDS))
  io.stdout:flush()
  for i, outcome in ipairs(system.capture_all(makes)) do
    if not outcome.succeeded then
      build.fail(outcome.output, trials[i].path, "the CUDA toolkit")
    end
  end
  return trials
end

--- Checks a candidate against float64 and times a step, or shows why that failed.
---@param trial tilemlp.Trial
---@param tokens? string
---@return number? milliseconds
local function time_trial(trial, tokens)
  local command = { trial.path .. "/build/check", "--path", "fused", "--seconds", SECONDS }
  if tokens then
    table.insert(command, "--tokens")
    table.insert(command, tokens)
  end
  local right, report = system.capture(command)
  local milliseconds = right and tonumber(report:match("\n%s*time%s+([%d.]+) ms") or "") or nil
  if not milliseconds then
    io.stderr:write(report, "\nThe self-check failed with ", describe(trial), ".\n")
  end
  return milliseconds
end

--- The defaults run first and last, so that a card which warms up shows as noise, not as a gain.
---@param trials tilemlp.Trial[] the defaults first
---@param tokens? string
---@return number noise as a fraction of a step
local function time_trials(trials, tokens)
  local stop = "Without a time for the defaults, there is nothing to compare with."
  local before = system.expect(time_trial(trials[1], tokens), stop)
  for i = 2, #trials do
    trials[i].milliseconds = time_trial(trials[i], tokens)
  end
  local after = system.expect(time_trial(trials[1], tokens), stop)
  trials[1].milliseconds = (before + after) / 2
  return math.max(LEAST_NOISE, math.abs(after - before) / trials[1].milliseconds)
end

---@param trials tilemlp.Trial[]
---@param current tilemlp.Kernel
---@param noise number
local function print_table(trials, current, noise)
  print("\n  band  width     step, ms   change")
  for i, trial in ipairs(trials) do
    local result, time = "     failed", trial.milliseconds
    if i == 1 then
      result = ("%11.3f  default"):format(time)
    elseif time then
      result = ("%11.3f  %+6.1f%%"):format(time, 100 * (time / trials[1].milliseconds - 1))
    end
    local remark = i > 1 and kernel.same(trial, current) and "  in the spec" or ""
    print(("  %4d  %5d  %s%s"):format(trial.band, trial.width, result, remark))
  end
  print(("\nChanges within %.1f%% are noise."):format(100 * noise))
end

--- The fastest, unless the defaults or the spec's own choice are within the noise of it.
---@param trials tilemlp.Trial[]
---@param current tilemlp.Kernel
---@param noise number
---@return tilemlp.Trial
local function pick(trials, current, noise)
  local fastest = trials[1]
  for _, trial in ipairs(trials) do
    fastest = (trial.milliseconds or math.huge) < fastest.milliseconds and trial or fastest
  end
  for i, trial in ipairs(trials) do
    local close = (trial.milliseconds or math.huge) * (1 - noise) <= fastest.milliseconds
    if close and (i == 1 or kernel.same(trial, current)) then
      return trial
    end
  end
  return fastest
end

--- Names only what differs from the defaults, so that the rest goes on following the heuristic.
---@param best tilemlp.Kernel
---@param default tilemlp.Kernel
---@param current tilemlp.Kernel
---@return string
local function advice(best, default, current)
  local overridden = not kernel.same(current, default)
  if kernel.same(best, default) then
    return "The defaults are the best" .. (overridden and ": remove the spec's kernel key." or ".")
  elseif kernel.same(best, current) then
    return "The spec's kernel key is the best."
  end
  local fields = {}
  for _, name in ipairs({ "band", "width" }) do
    if best[name] ~= default[name] then
      fields[#fields + 1] = name .. " = " .. text.number(best[name])
    end
  end
  local lead = overridden and "Replace the spec's kernel key with:" or "Add to the spec:"
  return lead .. "\n\n  kernel = { " .. table.concat(fields, ", ") .. " },"
end

---@param spec tilemlp.Spec
---@param arguments tilemlp.Arguments
return function(spec, arguments)
  local obstacle = kernel.why_not_fused(spec)
  if obstacle then
    system.fail("nothing to tune: " .. spec.name .. " has no fused path, because " .. obstacle)
  end
  require_hopper()
  build.in_folder(arguments.output, function(path)
    local trials, current = build_trials(spec, path, arguments), kernel.choose(spec)
    local noise = time_trials(trials, arguments.tokens)
    print_table(trials, current, noise)
    print(advice(pick(trials, current, noise), trials[1], current))
    for _, trial in ipairs(trials) do
      system.expect(trial.milliseconds, "Do not use " .. describe(trial) .. ": it failed.")
    end
  end)
end
