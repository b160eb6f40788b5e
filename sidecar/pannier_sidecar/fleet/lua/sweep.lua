#!lua flags=allow-oom
-- Removes the dead values of keys of one namespace. It leaves live values and leases alone.
-- ARGV: the epoch and where it began, the positions from which the namespace's copies and originals
-- are alive, version_ms, and whether tags count. Then for each key the encoded tags that were
-- judged, and the position from which an original with them is alive.
-- Each key's reply is how many values were removed, or {bytes, tags} if tags are to be judged first.
local epoch, has_tags = ARGV[1], ARGV[6] == '1'
local began, copies_from, originals_from, version_ms = ARGV[2] + 0, ARGV[3] + 0, ARGV[4] + 0, ARGV[5] + 0

-- The second result asks for the value's tags to be judged.
local function is_dead(key, schema, known_tags, tags_from)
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
  local tags, tags_end = read_tags(record)
  if not (has_tags and tags and tags[1]) then
    return false
  end
  local tag_bytes = string.sub(record, HEADER_END + 1, tags_end)
  if tag_bytes ~= known_tags then
    return false, {tag_bytes, tags}
  end
  return position < tonumber(tags_from)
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

local function sweep(key, ...)
  local fields, removed, question = redis.pcall('HKEYS', key), 0, nil
  for _, field in ipairs(fields) do
    if string.sub(field, 1, 2) == '1m' then
      local schema = string.sub(field, 3)
      local dead, tags = is_dead(key, schema, ...)
      question = question or tags
      if dead and #fields == 2 then
        return redis.call('UNLINK', key)
      elseif dead then
        redis.call('HDEL', key, field, '1v' .. schema)
        removed = removed + 1
      end
    end
  end
  if removed > 0 then
    shorten(key)
  end
  return question or removed
end

local replies = {}
for index, key in ipairs(KEYS) do
  replies[index] = sweep(key, unpack(ARGV, 5 + 2 * index, 6 + 2 * index))
end
return replies
