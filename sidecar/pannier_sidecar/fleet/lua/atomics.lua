-- Carries out Add, Increment, Touch and Delete. Each reply is {outcome, existed, count}, where
-- the count is a counter's value, or the seconds that a touched key had left.
-- The marks may be on another server, so the sidecar says from which position on a copy and an
-- original are alive, given their tags. If a value has other tags than it has judged, the reply is
-- {RETRY, their bytes, the tags}.
local NOT_A_COUNTER, OVERFLOW = 5, 6
-- A checksum is slow in Lua and holds all of Redis up, so a longer value is taken to be whole.
local MAX_CHECKED_BYTES = 512
-- What lets a counter's hash be packed, as value.lua explains.
local SHORT_ID_DIGITS, UNDATED = 8, 0

-- Returns the value that a read would take for fresh, if any. The second result is a RETRY.
local function find_value(meta, record, epoch, name_crc, known_tags, copies_from, originals_from)
  local value_epoch, position, load_id, loaded_at, fresh_until, keep_until = parse_meta(meta)
  local tags, tags_end = read_tags(record)
  if not tags or value_epoch ~= epoch or now >= fresh_until + 0 then
    return
  end
  local tag_bytes, is_copy = string.sub(record, HEADER_END + 1, tags_end), not is_original(record)
  if tag_bytes ~= known_tags then
    return nil, {RETRY, tag_bytes, tags}
  elseif position + 0 < (is_copy and copies_from or originals_from) + 0
    or (is_copy and now + 1 < loaded_at + 0) then
    return
  end
  local value = {
    record = record, load_id = load_id, loaded_at = loaded_at,
    fresh_until = fresh_until + 0, keep_until = keep_until + 0}
  if #record - tags_end <= MAX_CHECKED_BYTES then
    value.head = string.sub(record, CHECKSUM_BYTES + 1, tags_end)
    value.body, value.head_crc = string.sub(record, tags_end + 1), crc32(value.head, name_crc)
    if checksum_of(value.body, value.head_crc) ~= string.sub(record, 1, CHECKSUM_BYTES) then
      return
    end
  end
  return value
end

-- Returns an outcome, the new record and the new number.
local function increment(key, value, delta, load_id, name_crc)
  if not value.body then
    return NOT_A_COUNTER
  end
  -- A Lua number has only 53 bits, so Redis does the sum in a field that no one else sees.
  redis.call('HSET', key, '1sum', value.body)
  local sum = redis.pcall('HINCRBY', key, '1sum', delta)
  local number = redis.call('HGET', key, '1sum')
  redis.call('HDEL', key, '1sum')
  if type(sum) == 'table' then
    return string.find(sum.err, 'overflow', 1, true) and OVERFLOW or NOT_A_COUNTER
  end
  local head, head_crc = value.head, value.head_crc
  local is_copy = not is_original(value.record)
  if is_copy or #value.load_id > SHORT_ID_DIGITS then
    -- A value that is counted in becomes an original, with this write's short load ID.
    head = string.sub(head, 1, 1) .. '\2' .. string.sub(head, 3, 10) .. struct.pack('<I8', load_id)
      .. string.sub(head, 19, 26) .. '\0\0\0\0' .. string.sub(head, 31)
    head_crc, value.load_id = crc32(head, name_crc), load_id
    value.keep_until = is_copy and value.fresh_until or value.keep_until
  end
  return STORED, checksum_of(number, head_crc) .. head .. number, number
end

-- From ARGV[at]: schema, epoch, version_ms and hold_off_ms, then ten for each key.
-- `record` is what an absent key is given; an empty one leaves it absent. A write with no load ID
-- is one that the sidecar has refused.
local function write_values(first_key, at, unheard)
  local schema, epoch, version_ms, hold_off_ms = unpack(ARGV, at, at + 3)
  local meta_field, value_field = '1m' .. schema, '1v' .. schema

  local function write(key, mode, missed_at, load_id, ttl_ms, record, delta, name_crc, ...)
    if load_id == '0' then
      return UNCHANGED
    end
    local hash = survey(key)
    local old_meta = hash[1] and redis.call('HGET', key, meta_field)
    if must_catch_up(unheard, record, epoch, old_meta) or (missed_at ~= '0' and unheard.must_hear[key]) then
      return RETRY
    end
    local old_record = old_meta and redis.call('HGET', key, value_field) or ''
    local value, retry = find_value(old_meta, old_record, epoch, name_crc + 0, ...)
    local change = {version_ms = version_ms + 0}

    if retry then
      return retry
    elseif mode == 'delete' then
      change.hold_off_ms = tonumber(hold_off_ms)
      replace(key, hash, change, {}, now)
      return {INVALIDATED, value and 1 or 0}
    elseif value and mode == 'add' then
      return {UNCHANGED, 1}
    elseif value and mode == 'touch' then
      local fresh_until = now + ttl_ms
      local keep_until = fresh_until + value.keep_until - value.fresh_until
      local meta = format_meta(epoch, value.record, value.load_id, value.loaded_at, fresh_until, keep_until)
      -- A sidecar asks again when its copy expires, so only a shorter life has to be logged.
      change.spared, change.is_unlogged = {[value_field] = true}, fresh_until >= value.fresh_until
      local version, version_until = parse_version(hash['1cached'])
      if version_until == value.keep_until then
        change.version, change.has_value = version, true
      end
      replace(key, hash, change, {meta_field, meta}, keep_until)
      return {change.is_unlogged and UNCHANGED or STORED, 1, math.floor((value.fresh_until - now) / 1000)}
    elseif value then
      local outcome, new_record, number = increment(key, value, delta, load_id, name_crc + 0)
      if new_record then
        local meta = format_meta(epoch, new_record, value.load_id, UNDATED, value.fresh_until, value.keep_until)
        -- Redis does not pack a hash again that has once had a long field.
        hash.must_unlink = meta ~= old_meta
        replace(key, hash, change, {meta_field, meta, value_field, new_record}, value.keep_until)
      end
      return {outcome, 1, number}
    elseif record == '' then
      return UNCHANGED
    end
    local keep_until = now + ttl_ms
    local meta = format_meta(epoch, record, load_id, mode == 'increment' and UNDATED or now, keep_until, keep_until)
    hash.must_unlink = hash.must_unlink or old_meta ~= nil
    replace(key, hash, change, {meta_field, meta, value_field, record}, keep_until)
    return {STORED, 0, delta}
  end

  local replies = {}
  for index = first_key, #KEYS do
    local own = at + 4 + 10 * (index - first_key)
    replies[#replies + 1] = write(KEYS[index], unpack(ARGV, own, own + 9))
  end
  return replies
end
