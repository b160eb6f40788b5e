-- Reads and signs encoded records.
local CHECKSUM_BYTES, HEADER_END = 4, 36

-- What CRC-32 makes of a byte's low four bits, and of its high four.
local CRC_OF_LOW = {
  0x00000000, 0x77073096, 0xee0e612c, 0x990951ba, 0x076dc419, 0x706af48f, 0xe963a535, 0x9e6495a3,
  0x0edb8832, 0x79dcb8a4, 0xe0d5e91e, 0x97d2d988, 0x09b64c2b, 0x7eb17cbd, 0xe7b82d07, 0x90bf1d91}
local CRC_OF_HIGH = {
  0x00000000, 0x1db71064, 0x3b6e20c8, 0x26d930ac, 0x76dc4190, 0x6b6b51f4, 0x4db26158, 0x5005713c,
  0xedb88320, 0xf00f9344, 0xd6d6a3e8, 0xcb61b38c, 0x9b64c2b0, 0x86d3d2d4, 0xa00ae278, 0xbdbdf21c}

-- Continues a CRC-32, as zlib's does. Calls are slow, so it reads four bytes at a time.
local function crc32(text, crc)
  local bxor, padded = bit.bxor, text .. '\0\0\0'
  crc = bit.bnot(crc)
  for index = 1, #text do
    if index % 4 == 1 then
      crc = bxor(crc, (struct.unpack('<i4', padded, index)))
    end
    crc = crc % 2 ^ 32
    local byte, low = crc % 256, crc % 16
    crc = bxor((crc - byte) / 256, CRC_OF_LOW[low + 1], CRC_OF_HIGH[(byte - low) / 16 + 1])
  end
  return bit.bnot(crc)
end

local function checksum_of(text, crc)
  return struct.pack('>i4', crc32(text, crc))
end

-- Returns the record's tags, and where they end. Nothing for "not found", or another format.
local function read_tags(record)
  if #record < HEADER_END or string.byte(record, 5) ~= 1 or string.byte(record, 6) == 0 then
    return
  end
  local tags, last = {}, HEADER_END
  for index = 1, (struct.unpack('<H', record, HEADER_END - 1)) do
    local size = last + 4 <= #record and struct.unpack('<I4', record, last + 1)
    if not size or last + 4 + size > #record then
      return
    end
    tags[index], last = string.sub(record, last + 5, last + 4 + size), last + 4 + size
  end
  return tags, last
end
