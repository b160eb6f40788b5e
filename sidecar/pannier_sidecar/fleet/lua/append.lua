#!lua flags=allow-oom
-- Logs a change and makes its marks. It changes no value.
-- ARGV from AT are the tags, or for `all` the position from which it spares originals.
local AT = 9
-- Twice what one entry can add.
local MOST_PRUNED_MARKS = 1000
-- About what a short tag's mark takes.
local MARK_BYTES = 150

local epoch, position, previous = log_change()
if marking == 'all' then
  mark_everything(namespace, position, tonumber(ARGV[AT]))
elseif marking ~= 'hold' and ARGV[AT] then
  for index = AT, #ARGV do
    redis.call('ZADD', marks, digits(position), 't:' .. namespace .. ':' .. ARGV[index])
  end
  local excess = redis.call('ZCOUNT', marks, '(0', '+inf') - most_marks
  prune_marks('+inf', math.min(math.max(excess, 0), MOST_PRUNED_MARKS), excess * MARK_BYTES)
  if marking == 'sweep' then
    want_sweep(namespace, position)
  end
end
return {epoch, position, previous}
