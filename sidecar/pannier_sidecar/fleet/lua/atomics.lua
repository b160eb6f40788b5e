-- Carries out Add, Increment, Touch and Delete. Each reply is {outcome, existed, a counter's value}.
-- The marks may be on another server, so the sidecar says from which position on values are alive.
-- If a value has tags that it has not judged, the reply is {RETRY, their bytes, the tags}.
local NOT_A_COUNTER, OVERFLOW = 5, 6
-- A checksum is slow in Lua and holds all of Redis up, so a longer value is taken to be whole.
local MAX_CHECKED_BYTES = 512

-- Returns the value that a read would take for fresh, if any. The second result is a RETRY.
local function find_value(fields, epoch, alive_from, name_crc, known_tags, known_alive_from)
  local value_epoch, position, load_id, loaded_at, fresh_until, keep_until = parse_meta(fields[6])
  local record = fields[7] or ''
  local tags, tags_end = read_tags(record)
  if not tags or value_epoch ~= epoch or tonumber(position) < alive_from
    or now + 1 < tonumber(loaded_at) or now >= tonumber(fresh_until) then
    return
  end
  if #tags > 0 then
    local tag_bytes = string.sub(record, HEADER_END + 1, tags_end)
    if tag_bytes ~= known_tags then
      return nil, {RETRY, tag_bytes, tags}
    elseif tonumber(position) < tonumber(known_alive_from) then
      return
    end
  end
  local value = {
    record = record, load_id = load_id,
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
local function increment(key, value, delta)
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
  return STORED, checksum_of(number, value.head_crc) .. value.head .. number, number
end

-- From ARGV[at]: schema, epoch, version_ms, hold_off_ms and the namespace's mark, then eight for
-- each key. `record` is what an absent key is given; an empty one leaves it absent.
local function write_values(first_key, at, unheard)
  local schema, epoch, version_ms, hold_off_ms, alive_from = unpack(ARGV, at, at + 4)

  local function write(key, operation, load_id, ttl_ms, record, delta, name_crc, ...)
    if operation == 'skip' then
      return UNCHANGED
    elseif must_catch_up(unheard, record) then
      return RETRY
    end
    local fields = get_lasting_fields(key, '1m' .. schema, '1v' .. schema)
    local value, retry = find_value(fields, epoch, tonumber(alive_from), tonumber(name_crc), ...)
    local change = {version_ms = tonumber(version_ms)}
    local function store(...)
      replace(key, fields, change, value_fields(schema, epoch, ...))
    end

    if retry then
      return retry
    elseif operation == 'delete' then
      change.hold_off_ms = tonumber(hold_off_ms)
      replace(key, fields, change, {}, now)
      return {INVALIDATED, value and 1 or 0}
    elseif value and operation == 'add' then
      return {UNCHANGED, 1}
    elseif value and operation == 'touch' then
      local stale_ms = value.keep_until - value.fresh_until
      store(value.load_id, ttl_ms, ttl_ms + stale_ms, value.record)
      return {STORED, 1}
    elseif value then
      local outcome, new_record, number = increment(key, value, delta)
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
    local own = at + 5 + 8 * (index - first_key)
    replies[#replies + 1] = write(KEYS[index], unpack(ARGV, own, own + 7))
  end
  return replies
end
