-- Logs one change.
local fresh, nonce, known, most_entries, most_marks, data, namespace, marking = unpack(ARGV, 1, 8)
local head = ensure_epoch(fresh, '')
local head_position = position_of(head)

-- Returns the epoch, the change's position and the previous nonce.
-- Positions follow the clock, so that a log that was rewound does not give them out again.
local function log_change()
  local epoch, previous, position = head[2][2], head[2][4], math.max(head_position + 1, known + 1, now_us)
  append(epoch, position, nonce, previous, data, most_entries)
  if marking == 'hold' then
    redis.call('ZADD', marks, '-1', 'h:')
  end
  return epoch, position, previous
end
