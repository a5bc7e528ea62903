-- The formats of a buffer's elements.
local formats = {}

local BYTES = { fp32 = 4, fp16 = 2, bf16 = 2, e4m3 = 1 }

---@param program tilemlp.Program
---@param buffer tilemlp.Buffer
---@return string
function formats.of(program, buffer)
  return buffer.format or program.dtype
end

---@param program tilemlp.Program
---@param buffer tilemlp.Buffer
---@return integer
function formats.bytes(program, buffer)
  return BYTES[formats.of(program, buffer)]
end

return formats
