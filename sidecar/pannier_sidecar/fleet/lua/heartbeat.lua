#!lua flags=allow-oom
-- Renews a membership, reads the log, and forgets old entries and marks.
-- log/follower.py names the arguments and the reply.
local fresh, to_end, member, delay_ms, after, count, log_us, life_us = unpack(ARGV, 1, 8)
local server, answer, patience_ms, followed, shards, has_moved, lost_until = unpack(ARGV, 9, 15)
local head = ensure_epoch(fresh, to_end)

local function log_own(data, after_position)
  local position = math.max(position_of(head), after_position, now_us) + 1
  append(head[2][2], position, fresh, head[2][4], data, digits(2 ^ 31))
  head = read_head()
  return position
end

local is_new_server, is_overdue = answer_roll(head[2][2], server, member, answer, patience_ms + 0)
if is_overdue then
  -- Originals are spared from position 1 on, which is all of them.
  local data = '{"format":1,"member":"","namespace":"*","all":true,"source":"roll_call","spared_from":1}'
  mark_everything('*', log_own(data, tonumber(lost_until)), 1)
  clear_roll(head[2][2], server)
elseif followed == head[2][2] and position_of(head) <= tonumber(lost_until) then
  -- Values may carry the positions that were lost, so the log must not give them out again.
  log_own('{"format":1,"member":""}', tonumber(lost_until))
end
renew_membership(member, answer, delay_ms)

-- The remaining ARGV: epochs that the member has left, each with the newest position that it knew.
local past, MOST_PAST_EPOCHS, PAST_TTL_MS = KEYS[5], 1000, 30 * 86400 * 1000
if ARGV[16] and followed == head[2][2] then
  local known = redis.pcall('HLEN', past)
  if type(known) ~= 'number' or known > MOST_PAST_EPOCHS then
    redis.call('UNLINK', past)
  end
  for index = 16, #ARGV, 2 do
    if (tonumber(redis.call('HGET', past, ARGV[index])) or 0) < tonumber(ARGV[index + 1]) then
      redis.call('HSET', past, ARGV[index], ARGV[index + 1])
    end
  end
  redis.call('PEXPIRE', past, digits(PAST_TTL_MS))
end

-- What the members have told each other, in one hash:
--   life, life_until    the longest life of any member's entries, and until when one may be alive
--   shards, shards_at   the Cluster primaries that the last member used, and when that last changed
--   failover            when the log last moved to another server, until that no longer matters
local facts, FAILOVER_MS = KEYS[6], 5 * 60 * 1000
local known = redis.pcall('HMGET', facts, 'life', 'life_until', 'shards', 'shards_at', 'failover')
if known.err then
  redis.call('UNLINK', facts)
end

local life = tonumber(known[1]) or 0
if tonumber(life_us) >= life or now_us > (tonumber(known[2]) or 0) then
  life = tonumber(life_us)
  redis.call('HSET', facts, 'life', life_us, 'life_until', digits(now_us + life))
end

local shards_at = tonumber(known[4]) or 0
if shards ~= (known[3] or '') then
  shards_at = known[3] and now or 0
  redis.call('HSET', facts, 'shards', shards, 'shards_at', digits(shards_at))
end

local failover = tonumber(known[5])
if is_new_server or has_moved == '1' then
  failover = now
  redis.call('HSET', facts, 'failover', digits(now))
elseif failover and math.abs(now - failover) > FAILOVER_MS then
  failover = nil
  redis.call('HDEL', facts, 'failover')
end

local page = read_after(head, after, count)
redis.call('XTRIM', log, 'MINID', digits(math.max(math.min(position_of(head), now_us - log_us), 0)))
-- A member that has just stored a longer-lived entry takes up to its delay to say so.
prune_marks(digits(now_us - life - delay_ms * 1000), 500, 0)
local oldest_mark = redis.call('ZRANGE', marks, '(0', digits(position_of(head)), 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')[2]
return {
  page,
  now_us - mark_of('e:' .. head[2][2]),
  redis.call('ZCARD', members) - 1,
  count_absent(),
  tonumber(oldest_mark) or position_of(head) + 1,
  math.abs(now - shards_at) > tonumber(delay_ms) and 1 or 0,
  failover and 1 or 0,
  mark_of('w:'),
}
