-- Asks for the leases of keys that were just read and had no value that would do.
-- Each key's reply is GRANTED alone, or {state, ms, load_id, min_version, last_version, held_until}.
-- The ms are how long to wait, or with GRANTED how old the lease is.
local GRANTED, LOADING, TOO_SOON, NEW_VALUE, MISS = 1, 2, 3, 4, 5
local schema, epoch, position, inbox = unpack(ARGV, 1, 4)
local oldest, lease_ms, interval_ms = ARGV[5] + 0, ARGV[6] + 0, ARGV[7] + 0
local version_ms, takeover_ms = ARGV[8] + 0, ARGV[9] + 0
local meta_field, lease_field, background_field = '1m' .. schema, '1l' .. schema, '1b' .. schema
local lease_tail = ' ' .. position .. ' ' .. digits(now) .. ' ' .. digits(now + lease_ms)
local next_lease_at, keep_ms = digits(now + interval_ms), math.max(lease_ms, interval_ms)
local NO_KEY, NO_FIELDS = -2, {}

local function grant(key, left_ms, load_id, is_live)
  local lease = epoch .. ' ' .. load_id .. lease_tail
  redis.call('HSET', key, lease_field, lease, '1next', next_lease_at)
  if not is_live then
    redis.call('HSET', key, background_field, inbox)
  end
  if left_ms < keep_ms then
    redis.call('PEXPIRE', key, digits(keep_ms))
  end
  return GRANTED, 0
end

local function decide(key, left_ms, fields, load_id, rejected_load, is_live)
  if left_ms == NO_KEY and load_id ~= '0' then
    return grant(key, left_ms, load_id, is_live)
  end
  local value_epoch, value_position, value_id, _, _, keep_until = parse_meta(fields[1])
  if value_epoch and value_epoch ~= epoch and tonumber(value_position) > tonumber(position) then
    return NEW_VALUE, 0 -- It is from an epoch that the sidecar has yet to hear of.
  end
  if value_epoch == epoch and now < tonumber(keep_until) and rejected_load ~= value_id and rejected_load ~= '-1' then
    return NEW_VALUE, 0
  end

  local lease_epoch, holder, lease_position, granted_at, expires_at = parse_lease(fields[2])
  local is_held = lease_epoch == epoch and tonumber(lease_position) >= oldest
    and tonumber(granted_at) <= now and now < tonumber(expires_at)
  if load_id == '0' then
    return is_held and LOADING or MISS, 0
  end
  local too_soon_by = parse_time(fields[3]) - now
  if is_held and holder == load_id then
    return grant(key, left_ms, load_id, is_live)
  elseif is_held and takeover_ms > 0 and -too_soon_by >= takeover_ms then
    -- The holder may hang. It keeps the lease and shares it, so whichever fills first is stored.
    redis.call('HSET', key, '1next', next_lease_at)
    return GRANTED, now - granted_at, holder
  elseif is_held then
    redis.call('HSET', key, '1w' .. inbox, '')
    local holder_inbox = is_live and redis.call('HGET', key, background_field)
    if holder_inbox then
      redis.call('HDEL', key, background_field)
      notify(holder_inbox, 'wanted', key)
    end
    return LOADING, expires_at - now
  elseif too_soon_by > 0 and too_soon_by <= interval_ms then
    return TOO_SOON, too_soon_by
  end
  return grant(key, left_ms, load_id, is_live)
end

local replies = {}
for index = 1, #KEYS do
  local key, load_id, rejected_load, is_live = KEYS[index], unpack(ARGV, 7 + 3 * index, 9 + 3 * index)
  local left_ms, fields = redis.call('PTTL', key), NO_FIELDS
  if left_ms ~= NO_KEY then
    fields = read_if_hash('HMGET', key, meta_field, lease_field, '1next', '1floor', '1cached', '1held')
  end
  if not fields then
    redis.call('DEL', key)
    left_ms, fields = NO_KEY, NO_FIELDS
  end
  local state, ms, holder = decide(key, left_ms, fields, load_id, rejected_load, is_live == '1')
  if state == GRANTED and not (holder or fields[4] or fields[5] or fields[6]) then
    replies[index] = GRANTED
  else
    -- A source may number a key afresh, so its last version binds loads only for a while.
    local last_version, last_until = parse_version(fields[5])
    last_version = last_version and last_until <= now + version_ms and last_version or '0'
    local min_version = parse_version(fields[4]) or '0'
    replies[index] = {state, ms, holder or load_id, min_version, last_version, parse_time(fields[6])}
  end
end
return replies
