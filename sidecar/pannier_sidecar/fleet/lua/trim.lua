#!lua flags=allow-oom
-- Keeps the log and the marks within a number of bytes each, or only measures them if that is 0.
-- ARGV: those bytes, and the age in us below which entries stay because sidecars still read them.
-- Returns {the log's bytes, the marks' bytes}.
local most_bytes, min_age_us = tonumber(ARGV[1]), tonumber(ARGV[2])
-- What a sorted set takes for a member, beyond its name, and how much the allocator rounds that up.
local MARK_OVERHEAD, ROUNDING = 120, 1.125
-- Trimming to below the bound leaves room for what arrives before the next run.
local TARGET_SHARE = 0.8
local MAX_TRIMS, MAX_PRUNED_MARKS = 8, 1000
local head = read_head()
if not head then
  return {0, 0}
end

local function measure_log()
  local bytes = redis.pcall('MEMORY', 'USAGE', log, 'SAMPLES', 0)
  return type(bytes) == 'number' and bytes or 0
end

-- A stream is trimmed by time, so each step assumes that the bytes are spread evenly over it.
local log_bytes, head_position = measure_log(), position_of(head)
local limit = math.min(head_position, math.max(now_us, head_position) - min_age_us)
for _ = 1, MAX_TRIMS do
  local first = first_position()
  if most_bytes == 0 or log_bytes <= most_bytes or first >= limit then
    break
  end
  local excess = 1 - TARGET_SHARE * most_bytes / log_bytes
  redis.call('XTRIM', log, 'MINID', digits(math.min(first + 1 + (head_position - first) * excess, limit)))
  log_bytes = measure_log()
end

-- MEMORY USAGE would either walk every mark, or sample only the oldest ones.
local sample = redis.call('ZRANDMEMBER', marks, 64)
local mark_bytes = MARK_OVERHEAD + ROUNDING * #table.concat(sample) / #sample
local excess = math.ceil(redis.call('ZCARD', marks) - most_bytes / mark_bytes)
if most_bytes > 0 and excess > 0 then
  prune_marks('+inf', math.min(excess, MAX_PRUNED_MARKS), excess * mark_bytes)
end
return {log_bytes, redis.call('ZCARD', marks) * mark_bytes}
