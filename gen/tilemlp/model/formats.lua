-- The formats of a buffer's elements.
local formats = {}

formats.BITS = { fp32 = 32, fp16 = 16, bf16 = 16, e4m3 = 8, nf4 = 4, int32 = 32, int8 = 8 }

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
  return math.floor(formats.BITS[formats.of(program, buffer)] / 8)
end

return formats
