-- Logs one change and makes its marks. Returns the epoch, its position and the previous nonce.
-- Positions follow the clock, so that a log that was rewound does not give them out again.
local fresh, nonce, known, most_entries, most_marks, data, namespace, marking = unpack(ARGV, 1, 8)
local head = ensure_epoch(fresh, '')
-- Twice what one entry can add.
local MOST_PRUNED_MARKS = 1000
-- About what a short tag's mark takes.
local MARK_BYTES = 150

-- ARGV from `at` are the tags, or for `all` the position from which it spares originals.
local function log_change(at)
  local epoch, position = head[2][2], math.max(position_of(head) + 1, known + 1, now_us)
  append(epoch, position, nonce, head[2][4], data, most_entries)
  if marking == 'all' then
    mark_everything(namespace, position, tonumber(ARGV[at]))
  elseif marking == 'hold' then
    redis.call('ZADD', marks, -1, 'h:')
  elseif at and ARGV[at] then
    for index = at, #ARGV do
      redis.call('ZADD', marks, digits(position), 't:' .. namespace .. ':' .. ARGV[index])
    end
    local excess = redis.call('ZCOUNT', marks, '(0', '+inf') - most_marks
    prune_marks('+inf', math.min(math.max(excess, 0), MOST_PRUNED_MARKS), excess * MARK_BYTES)
    if marking == 'sweep' then
      want_sweep(namespace, position)
    end
  end
  return epoch, position, head[2][4]
end
