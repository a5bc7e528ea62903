-- Lua follows the process's locale when it prints and reads numbers, changes case, classifies
-- characters and compares strings. The compiler's output must not, so it runs in the C locale.
local locale = {}

--- `action`, made to run in the C locale and then to put back the caller's.
---@param action any a function with up to two results
---@return any
function locale.neutral(action)
  return function(...)
    local before = os.setlocale()
    os.setlocale("C")
    local ok, result, problem = pcall(action, ...)
    os.setlocale(before)
    if not ok then
      error(result, 0)
    end
    return result, problem
  end
end

return locale
