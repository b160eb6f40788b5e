-- Carries out Add, Increment, Touch and Delete. Each reply is {outcome, existed, count}, where
-- the count is a counter's value, or the seconds that a touched key had left.
-- The marks may be on another server, so the sidecar says from which position on a copy and an
-- original are alive, given their tags. If a value has other tags than it has judged, the reply is
-- {RETRY, their bytes, the tags}.
local NOT_A_COUNTER, OVERFLOW = 5, 6
-- A checksum is slow in Lua and holds all of Redis up, so a longer value is taken to be whole.
local MAX_CHECKED_BYTES = 512

-- Returns the value that a read would take for fresh, if any. The second result is a RETRY.
local function find_value(fields, epoch, name_crc, known_tags, copies_from, originals_from)
  local value_epoch, position, load_id, loaded_at, fresh_until, keep_until = parse_meta(fields[6])
  local record = fields[7] or ''
  local tags, tags_end = read_tags(record)
  if not tags or value_epoch ~= epoch or now >= tonumber(fresh_until) then
    return
  end
  local tag_bytes, is_copy = string.sub(record, HEADER_END + 1, tags_end), not is_original(record)
  if tag_bytes ~= known_tags then
    return nil, {RETRY, tag_bytes, tags}
  elseif tonumber(position) < tonumber(is_copy and copies_from or originals_from)
    or (is_copy and now + 1 < tonumber(loaded_at)) then
    return
  end
  local value = {
    record = record, load_id = load_id, loaded_at = loaded_at,
    fresh_until = tonumber(fresh_until), keep_until = tonumber(keep_until)}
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
local function increment(key, value, delta, name_crc)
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
  if not is_original(value.record) then
    -- A copy that is counted in becomes an original.
    head = string.sub(head, 1, 1) .. '\2' .. string.sub(head, 3, 26) .. '\0\0\0\0' .. string.sub(head, 31)
    head_crc, value.keep_until = crc32(head, name_crc), value.fresh_until
  end
  return STORED, checksum_of(number, head_crc) .. head .. number, number
end

-- From ARGV[at]: schema, epoch, version_ms and hold_off_ms, then ten for each key.
-- `record` is what an absent key is given; an empty one leaves it absent. A write with no load ID
-- is one that the sidecar has refused.
local function write_values(first_key, at, unheard)
  local schema, epoch, version_ms, hold_off_ms = unpack(ARGV, at, at + 3)

  local function write(key, mode, missed_at, load_id, ttl_ms, record, delta, name_crc, ...)
    if load_id == '0' then
      return UNCHANGED
    end
    local fields = get_lasting_fields(key, '1m' .. schema, '1v' .. schema)
    if must_catch_up(unheard, record, epoch, fields[6])
      or (missed_at ~= '0' and unheard.must_hear[key]) then
      return RETRY
    end
    local value, retry = find_value(fields, epoch, tonumber(name_crc), ...)
    local change = {version_ms = tonumber(version_ms)}
    local function store(...)
      replace(key, fields, change, value_fields(schema, epoch, ...))
    end

    if retry then
      return retry
    elseif mode == 'delete' then
      change.hold_off_ms = tonumber(hold_off_ms)
      replace(key, fields, change, {}, now)
      return {INVALIDATED, value and 1 or 0}
    elseif value and mode == 'add' then
      return {UNCHANGED, 1}
    elseif value and mode == 'touch' then
      local fresh_until = now + ttl_ms
      local keep_until = fresh_until + value.keep_until - value.fresh_until
      local meta = format_meta(epoch, value.record, value.load_id, value.loaded_at, fresh_until, keep_until)
      -- A sidecar asks again when its copy expires, so only a shorter life has to be logged.
      change.spared, change.is_unlogged = {['1v' .. schema] = true}, fresh_until >= value.fresh_until
      local version, version_until = parse_version(fields[2])
      if version_until == value.keep_until then
        change.version, change.has_value = version, true
      end
      replace(key, fields, change, {'1m' .. schema, meta}, keep_until)
      return {change.is_unlogged and UNCHANGED or STORED, 1, math.floor((value.fresh_until - now) / 1000)}
    elseif value then
      local outcome, new_record, number = increment(key, value, delta, tonumber(name_crc))
      if new_record then
        store(value.load_id, value.fresh_until - now, value.keep_until - now, new_record)
      end
      return {outcome, 1, number}
    elseif record == '' then
      return UNCHANGED
    end
    store(load_id, ttl_ms, ttl_ms, record)
    return {STORED, 0, delta}
  end

  local replies = {}
  for index = first_key, #KEYS do
    local own = at + 4 + 10 * (index - first_key)
    replies[#replies + 1] = write(KEYS[index], unpack(ARGV, own, own + 9))
  end
  return replies
end
