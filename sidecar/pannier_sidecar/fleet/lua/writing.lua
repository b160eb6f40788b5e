-- Deletes and replaces values. Some of a hash's fields outlive both.
local STORED, INVALIDATED, UNCHANGED, RETRY = 1, 2, 3, 4

-- In a Cluster: the nonce of the entry that will log this script's changes, and for how long each
-- changed key is to name it.
local entry_nonce, entry_ms

-- Versions have up to 20 digits, more than a Lua number holds.
local function is_below(a, b)
  return #a < #b or (#a == #b and a < b)
end

local function get_lasting_fields(key, ...)
  return get_fields(key, '1floor', '1cached', '1held', '1next', '1entry', ...) or {}
end

local function parse_entry(text)
  local nonce, expires_at = string.match(text or '', '^(%x+) (%d+)$')
  if nonce and tonumber(expires_at) > now then
    return nonce, tonumber(expires_at)
  end
end

local function is_outdated(fields, version)
  return version ~= '0' and (is_below(version, parse_version(fields[1]) or '0')
    or is_below(version, parse_version(fields[2]) or '0'))
end

-- Returns the higher of a stored version and a new one, and until when it lasts.
local function raise_version(text, new, lasts_ms)
  local version, expires_at = parse_version(text)
  if new ~= '0' then
    return (version and is_below(new, version)) and version or new, now + lasts_ms
  end
  return version, expires_at
end

-- The fields of a value that is stored now, and until when they last.
local function value_fields(schema, epoch, load_id, fresh_ms, keep_ms, record)
  local keep_until = now + keep_ms
  local meta = format_meta(epoch, record, load_id, now, now + fresh_ms, keep_until)
  return {'1m' .. schema, meta, '1v' .. schema, record}, keep_until
end

-- Deletes a key's values and leases. `kept` are fields to write in their place, until `keep_until`.
-- `change.spared` is a set of fields that stay as they are.
local function replace(key, fields, change, kept, keep_until)
  local function keep(field, text, expires_at)
    if expires_at and expires_at > now then
      kept[#kept + 1] = field
      kept[#kept + 1] = text .. digits(expires_at)
      keep_until = math.max(keep_until, expires_at)
    end
  end

  -- A version lasts as long as its value, and for a while without it.
  local version_ms, new_version = change.version_ms, change.version or '0'
  local last, last_until = raise_version(fields[2], new_version, version_ms)
  if change.has_value and new_version ~= '0' then
    last_until = keep_until
  elseif last and version_ms > 0 and not change.spared then
    last_until = math.min(last_until, now + version_ms)
  end
  if last then
    keep('1cached', last .. ' ', last_until)
  end
  local floor, floor_until = raise_version(fields[1], change.min_version or '0', version_ms)
  if floor then
    keep('1floor', floor .. ' ', floor_until)
  end
  keep('1held', '', math.max(parse_time(fields[3]), now + (change.hold_off_ms or 0)))
  keep('1next', '', parse_time(fields[4]))
  if entry_nonce and not change.is_unlogged then
    keep('1entry', entry_nonce .. ' ', now + entry_ms)
  elseif fields[5] then
    local nonce, expires_at = parse_entry(fields[5])
    keep('1entry', (nonce or '') .. ' ', expires_at)
  end

  if change.spared then
    for _, field in ipairs(redis.call('HKEYS', key)) do
      if not change.spared[field] then
        redis.call('HDEL', key, field)
      end
    end
  else
    redis.call('UNLINK', key)
  end
  if #kept > 0 then
    redis.call('HSET', key, unpack(kept))
  end
  if #kept > 0 or change.spared then
    redis.call('PEXPIRE', key, digits(keep_until - now))
  end
end

-- Returns the set of the fields of the key's originals from a position on, and until when they last.
local function find_originals(key, from)
  local spared, last = nil, now
  for _, field in ipairs(redis.pcall('HKEYS', key)) do
    if string.sub(field, 1, 2) == '1m' then
      local value_field = '1v' .. string.sub(field, 3)
      local meta, record = unpack(redis.call('HMGET', key, field, value_field))
      local _, position, _, _, _, keep_until = parse_meta(meta)
      if position and tonumber(position) >= from and tonumber(keep_until) > now and is_original(record or '') then
        spared, last = spared or {}, math.max(last, tonumber(keep_until))
        spared[field], spared[value_field] = true, true
      end
    end
  end
  return spared, last
end

-- From ARGV[at]: version_ms, hold_off_ms, and the position from which originals are spared or 0.
-- Then perhaps each key's min_version and version.
local function delete_values(first_key, at)
  local change = {version_ms = tonumber(ARGV[at]), hold_off_ms = tonumber(ARGV[at + 1])}
  local spared_from, replies = tonumber(ARGV[at + 2]), {}
  for index = first_key, #KEYS do
    local key, own, keep_until = KEYS[index], at + 3 + 2 * (index - first_key), now
    change.min_version, change.version = ARGV[own], ARGV[own + 1]
    if spared_from > 0 then
      change.spared, keep_until = find_originals(key, spared_from)
    end
    replace(key, get_lasting_fields(key), change, {}, keep_until)
    replies[#replies + 1] = INVALIDATED
  end
  return replies
end

-- Whether a record that is stored now could be judged wrongly by what the sidecar has heard.
-- Bytes 35 and 36 of a record count its tags.
local function must_catch_up(unheard, record, epoch, meta)
  if unheard.after and meta then
    -- A shard knows of a newer epoch only by the values that it has from it.
    local its_epoch, position = parse_meta(meta)
    return its_epoch and its_epoch ~= epoch and tonumber(position) > unheard.after
  end
  return unheard.all or (unheard.tags and string.sub(record, 35, 36) ~= '\0\0')
end
