-- Deletes and replaces values. Some of a hash's fields outlive both.
local STORED, INVALIDATED, UNCHANGED, RETRY = 1, 2, 3, 4

-- In a Cluster: the nonce of the entry that will log this script's changes, and for how long each
-- changed key is to name it.
local entry_nonce, entry_ms

-- Versions have up to 20 digits, more than a Lua number holds.
local function is_below(a, b)
  return #a < #b or (#a == #b and a < b)
end

-- Lists the names of a key's fields, and gives the texts of the lasting ones by name. Most keys
-- have none of those. `must_unlink` says that the key cannot just be written over.
local function survey(key)
  local hash = read_if_hash('HKEYS', key) or {must_unlink = true}
  for index = 1, #hash do
    local name = hash[index]
    if name == '1held' or name == '1next' or name == '1floor' or name == '1cached' or name == '1entry' then
      hash[name] = redis.call('HGET', key, name)
    end
  end
  return hash
end

local function parse_entry(text)
  local nonce, expires_at = string.match(text or '', '^(%x+) (%d+)$')
  if nonce and tonumber(expires_at) > now then
    return nonce, tonumber(expires_at)
  end
end

-- Whether a version is below a key's floor or its last version, given the texts of those fields.
local function is_outdated(version, floor, last)
  return version ~= '0' and (is_below(version, parse_version(floor) or '0')
    or is_below(version, parse_version(last) or '0'))
end

-- Returns the higher of a stored version and a new one, and until when it lasts.
local function raise_version(text, new, lasts_ms)
  local version, expires_at = parse_version(text)
  if new ~= '0' then
    return (version and is_below(new, version)) and version or new, now + lasts_ms
  end
  return version, expires_at
end

-- Adds a lasting field to `kept`, unless it has expired. Returns until when they all last.
local function keep(kept, keep_until, field, text, expires_at)
  if not expires_at or expires_at <= now then
    return keep_until
  end
  local count = #kept
  kept[count + 1], kept[count + 2] = field, text and text .. ' ' .. digits(expires_at) or digits(expires_at)
  return expires_at > keep_until and expires_at or keep_until
end

-- Whether writing `kept` leaves nothing of what the hash has now.
local function is_overwritten(hash, kept)
  for index = 1, #hash do
    local at = 1
    while kept[at] and kept[at] ~= hash[index] do
      at = at + 2
    end
    if not kept[at] then
      return false
    end
  end
  return true
end

-- Deletes a key's values and leases. `kept` are fields to write in their place, until `keep_until`.
-- `change.spared` is a set of fields that stay as they are.
local function replace(key, hash, change, kept, keep_until)
  local version_ms, hold_off_ms = change.version_ms, change.hold_off_ms or 0
  local new_version, min_version = change.version or '0', change.min_version or '0'
  if hash['1cached'] or new_version ~= '0' then
    -- A version lasts as long as its value, and for a while without it.
    local last, last_until = raise_version(hash['1cached'], new_version, version_ms)
    if change.has_value and new_version ~= '0' then
      last_until = keep_until
    elseif last and version_ms > 0 and not change.spared then
      last_until = math.min(last_until, now + version_ms)
    end
    keep_until = keep(kept, keep_until, '1cached', last, last_until)
  end
  if hash['1floor'] or min_version ~= '0' then
    keep_until = keep(kept, keep_until, '1floor', raise_version(hash['1floor'], min_version, version_ms))
  end
  if hash['1held'] or hold_off_ms > 0 then
    local held_until = math.max(parse_time(hash['1held']), now + hold_off_ms)
    keep_until = keep(kept, keep_until, '1held', nil, held_until)
  end
  if hash['1next'] then
    keep_until = keep(kept, keep_until, '1next', nil, parse_time(hash['1next']))
  end
  if entry_nonce and not change.is_unlogged then
    keep_until = keep(kept, keep_until, '1entry', entry_nonce, now + entry_ms)
  elseif hash['1entry'] then
    keep_until = keep(kept, keep_until, '1entry', parse_entry(hash['1entry']))
  end

  if change.spared then
    for _, field in ipairs(hash) do
      if not change.spared[field] then
        redis.call('HDEL', key, field)
      end
    end
  elseif hash.must_unlink or not is_overwritten(hash, kept) then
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
local function find_originals(key, hash, from)
  local spared, last = nil, now
  for _, field in ipairs(hash) do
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
  local change = {version_ms = ARGV[at] + 0, hold_off_ms = ARGV[at + 1] + 0}
  local spared_from = ARGV[at + 2] + 0
  for index = first_key, #KEYS do
    local key, own, keep_until = KEYS[index], at + 3 + 2 * (index - first_key), now
    local hash = survey(key)
    if ARGV[own] then
      change.min_version, change.version = ARGV[own], ARGV[own + 1]
    end
    if spared_from > 0 then
      change.spared, keep_until = find_originals(key, hash, spared_from)
    end
    replace(key, hash, change, {}, keep_until)
  end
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
