local time = redis.call('TIME')
local now_us = time[1] * 1000000 + time[2]
local now = (now_us - now_us % 1000) / 1000

-- Writes out a number's whole part. Lua's own conversion keeps only 14 digits, and Redis's is slow.
-- The keys of a batch share most of their times, so each is written only once.
local written = {}
local function digits(number)
  local text = written[number]
  if not text then
    text = string.format('%d', number)
    written[number] = text
  end
  return text
end
