#!lua flags=allow-oom
-- Removes the dead values of keys of one namespace. It leaves live values and leases alone.
-- ARGV: the epoch and where it began, the positions from which the namespace's copies and originals
-- are alive, and version_ms. Then for each key the position from which it is alive by its tags,
-- or 0 if those have yet to be judged.
-- Each key's reply lists {position, is an original, tags} for its values that are to be judged, or
-- is LATER if the script has read enough.
local LATER, MOST_READ_BYTES = 0, 1024 * 1024
local epoch, read_bytes = ARGV[1], 0
local began, copies_from, originals_from, version_ms = ARGV[2] + 0, ARGV[3] + 0, ARGV[4] + 0, ARGV[5] + 0

-- The second result describes a value whose tags are to be judged.
local function is_dead(key, schema, tags_from)
  local its_epoch, position = parse_meta(redis.call('HGET', key, '1m' .. schema))
  position = tonumber(position)
  if its_epoch ~= epoch then
    -- This script may be late, and the value's epoch the newer one.
    return position and position < began
  elseif position < originals_from then
    return true
  end
  local record = redis.call('HGET', key, '1v' .. schema) or ''
  read_bytes = read_bytes + #record
  local tags = read_tags(record)
  if position < copies_from and not is_original(record) then
    return true
  elseif not (tags and tags[1]) then
    return false
  end
  return position < tags_from, tags_from == 0 and {position, is_original(record) and 1 or 0, tags} or nil
end

-- Has the hash expire with the last of its fields, each of which ends in its time of expiry.
local function shorten(key)
  local last = now
  for _, field in ipairs(redis.call('HKEYS', key)) do
    if string.sub(field, 1, 2) ~= '1v' then
      local expires_at = parse_time(string.match(redis.call('HGET', key, field), '%d+$'))
      last = math.max(last, field == '1cached' and math.min(expires_at, now + version_ms) or expires_at)
    end
  end
  redis.call('PEXPIRE', key, digits(last - now))
end

local function sweep(key, tags_from)
  local fields, removed, tagged = redis.pcall('HKEYS', key), 0, {}
  for _, field in ipairs(fields) do
    if string.sub(field, 1, 2) == '1m' then
      local schema = string.sub(field, 3)
      local dead, value = is_dead(key, schema, tags_from)
      tagged[#tagged + 1] = value
      if dead and #fields == 2 then
        redis.call('UNLINK', key)
      elseif dead then
        redis.call('HDEL', key, field, '1v' .. schema)
        removed = removed + 1
      end
    end
  end
  if removed > 0 then
    shorten(key)
  end
  return tagged
end

local replies = {}
for index, key in ipairs(KEYS) do
  replies[index] = read_bytes < MOST_READ_BYTES and sweep(key, tonumber(ARGV[5 + index])) or LATER
end
return replies
