-- KEYS: the log, the marks, the members.
-- A log entry's ID is its position. Its fields are: e epoch, n nonce, p the previous nonce, d data.
-- The marks are a sorted set. A tag's score is its position, and any other's is minus a position:
--   t:<namespace>:<tag>
--   e:<epoch>      where the epoch began
--   a:<namespace>  the last `all`. The namespace * stands for every one.
--   p:<namespace>  the last `all` that spared some originals. It counts only while it equals a:.
--   o:<namespace>  where the originals begin that it spared
--   f:<namespace>  the floor: the latest tag mark that was forgotten
--   w:<namespace>  a sweep of dead values is wanted, up to here. w: alone is the latest of these.
-- A tag's mark must outlast the originals that it has ended. These three see to that:
--   h:             present once an original has had tags
--   s:             the last sweep of every namespace began here
--   r:             the same, even if Redis refused the sweep. Marks up to here may be forgotten.
local log, marks, members = KEYS[1], KEYS[2], KEYS[3]

local function position_of(entry)
  return string.sub(entry[1], 1, string.find(entry[1], '-', 1, true) - 1) + 0
end

-- The last entry; nothing unless the log and the marks agree.
local function read_head()
  local head = redis.pcall('XREVRANGE', log, '+', '-', 'COUNT', '1')[1]
  if head and #head[2] == 8 and head[2][1] == 'e'
    and type(redis.pcall('ZSCORE', marks, 'e:' .. head[2][2])) == 'string' then
    return head
  end
end

local function append(epoch, position, nonce, previous, data, most)
  local id = string.format('%d-0', position)
  redis.call('XADD', log, 'MAXLEN', '~', most, id, 'e', epoch, 'n', nonce, 'p', previous, 'd', data)
end

local function mark_of(name)
  return -(redis.call('ZSCORE', marks, name) or 0)
end

local function want_sweep(namespace, position)
  redis.call('ZADD', marks, 'LT', digits(-position), 'w:', digits(-position), 'w:' .. namespace)
end

-- Ends a namespace's values, except for the originals from `spared_from` on, unless that is 0.
local function mark_everything(namespace, position, spared_from)
  if spared_from > 0 then
    local last = mark_of('a:' .. namespace)
    local originals = mark_of('p:' .. namespace) == last and mark_of('o:' .. namespace) or last
    originals = math.max(originals, math.min(spared_from, position))
    redis.call('ZADD', marks, digits(-position), 'p:' .. namespace, digits(-originals), 'o:' .. namespace)
  end
  redis.call('ZADD', marks, digits(-position), 'a:' .. namespace)
  want_sweep(namespace, position)
end

-- Starts an epoch, which ends every value in Redis, if there is none or the one there is `to_end`.
-- Returns the log's last entry.
local function ensure_epoch(fresh, to_end)
  local head = read_head()
  if head and head[2][2] ~= to_end then
    return head
  end
  -- Every value names its epoch, and value.lua says why that has to be short.
  local epoch = string.sub(fresh, 1, 8)
  redis.call('UNLINK', log, marks, members)
  redis.call('ZADD', marks, digits(-now_us), 'e:' .. epoch)
  want_sweep('*', now_us)
  append(epoch, now_us, fresh, '', '', '1')
  return read_head()
end

-- Forgets the oldest tag marks, and raises their namespaces' floors in their place.
-- A mark that may have ended an original stays until a sweep has removed that, unless
-- the marks are `bytes_over` their bound by so much that Redis is in danger.
local function prune_marks(before, count, bytes_over)
  local MOST_BYTES_OVER = 32 * 1024 * 1024
  local old = redis.call('ZRANGE', marks, '(0', before, 'BYSCORE', 'LIMIT', 0, count, 'WITHSCORES')
  local released = #old > 0 and bytes_over < MOST_BYTES_OVER and mark_of('r:')
  -- Only the first sweep finds the originals that release 0.2 has stored.
  if released and tonumber(old[#old]) > released and (released == 0 or mark_of('h:') > 0) then
    want_sweep('*', tonumber(old[#old]))
    old = redis.call('ZRANGE', marks, '(0', digits(math.abs(released)), 'BYSCORE', 'LIMIT', 0, #old / 2, 'WITHSCORES')
  end
  if #old == 0 then
    return
  end
  local first = redis.call('ZCOUNT', marks, '-inf', 0)
  redis.call('ZREMRANGEBYRANK', marks, first, first + #old / 2 - 1)
  local floors = {}
  for index = 1, #old, 2 do
    local namespace = string.match(old[index], '^t:([^:]*):')
    if namespace then
      floors[namespace] = old[index + 1]
    end
  end
  for namespace, position in pairs(floors) do
    redis.call('ZADD', marks, 'LT', digits(-position), 'f:' .. namespace)
  end
end
