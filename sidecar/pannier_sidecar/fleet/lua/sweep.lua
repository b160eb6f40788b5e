#!lua flags=allow-oom
-- Removes the dead values of keys of one namespace. It leaves live values and leases alone.
-- ARGV: the epoch and where it began, the positions from which the namespace's copies and originals
-- are alive, version_ms, and whether tags count.
-- Each key's reply lists {position, tags} for its originals whose tags are still to be judged.
local epoch, has_tags = ARGV[1], ARGV[6] == '1'
local began, copies_from, originals_from, version_ms = ARGV[2] + 0, ARGV[3] + 0, ARGV[4] + 0, ARGV[5] + 0

-- The second result is the position and the tags of an original that has some.
local function is_dead(key, schema)
  local its_epoch, position = parse_meta(redis.call('HGET', key, '1m' .. schema))
  position = tonumber(position)
  if its_epoch ~= epoch then
    -- This script may be late, and the value's epoch the newer one.
    return position and position < began
  elseif position < originals_from then
    return true
  elseif position >= copies_from and not has_tags then
    return false
  end
  local record = redis.call('HGET', key, '1v' .. schema) or ''
  if not is_original(record) then
    return position < copies_from
  end
  local tags = has_tags and read_tags(record)
  return false, tags and tags[1] and {position, tags} or nil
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

local function sweep(key)
  local fields, removed, tagged = redis.pcall('HKEYS', key), 0, {}
  for _, field in ipairs(fields) do
    if string.sub(field, 1, 2) == '1m' then
      local schema = string.sub(field, 3)
      local dead, original = is_dead(key, schema)
      tagged[#tagged + 1] = original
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
  replies[index] = sweep(key)
end
return replies
