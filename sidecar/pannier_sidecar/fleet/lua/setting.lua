-- Carries out Sets. `Mode` in cache/ports.py says what condition each mode has. The sidecar has
-- checked it as far as it can, and sends a Set that failed it with an empty record.
-- `since` is the position after which a change of the key counts against the Set.

-- Whether an Invalidate deleted the key after a log position, by this server's clock.
local function was_deleted_after(fields, position, hold_off_ms)
  local held_until = parse_time(fields[3])
  return held_until > now and (held_until - hold_off_ms) * 1000 > tonumber(position)
end

-- Returns whether to store. The second result is a reply that sends the Set back to the sidecar.
local function check(key, fields, unheard, epoch, hold_off_ms, mode, since, load_id, record, known)
  if record == '' then
    return false
  elseif mode == 'plain' then
    return not (was_deleted_after(fields, since, hold_off_ms)
      or (unheard.invalidated[key] and hold_off_ms ~= '0'))
  elseif mode == 'through' then
    local _, holder, _, _, expires_at = parse_lease(fields[6])
    return holder == load_id and now < tonumber(expires_at)
  elseif must_catch_up(unheard, record, epoch, fields[7]) then
    return false, RETRY
  elseif mode == 'authoritative' and since ~= '0' and unheard.must_hear[key] then
    return false, RETRY
  elseif mode == 'authoritative' then
    return true
  elseif not entry_nonce then
    return not unheard.is_partial and (unheard.changed_at[key] or 0) <= tonumber(since)
  end
  -- In a Cluster the key's last change may not be in the log yet. Only the sidecar can tell.
  local last_entry = parse_entry(fields[5])
  if last_entry and last_entry ~= known then
    return false, {RETRY, last_entry}
  end
  -- A sidecar of release 0.1 names no entry, so its Invalidate is known only by its time.
  return last_entry or not was_deleted_after(fields, since, hold_off_ms)
end

-- From ARGV[at]: schema, epoch, version_ms and hold_off_ms, then eight for each key.
local function write_values(first_key, at, unheard)
  local schema, epoch, version_ms, hold_off_ms = unpack(ARGV, at, at + 3)
  local replies = {}
  for index = first_key, #KEYS do
    local key, own = KEYS[index], at + 4 + 8 * (index - first_key)
    local mode, since, load_id, fresh_ms, keep_ms, record, version, known = unpack(ARGV, own, own + 7)
    local fields = get_lasting_fields(key, '1l' .. schema, '1m' .. schema)
    local may_store, reply =
      check(key, fields, unheard, epoch, hold_off_ms, mode, since, load_id, record, known)
    if version ~= '0' and unheard.versioned[key] and not (fields[1] or fields[2]) then
      reply = RETRY -- The key was evicted, along with a version that the sidecar has yet to hear.
    end

    if (mode ~= 'through' and is_outdated(fields, version)) or (mode == 'reader' and not may_store) then
      reply = reply or UNCHANGED
    elseif not reply then
      local kept, keep_until = {}, now
      if may_store and tonumber(keep_ms) > 0 then
        kept, keep_until = value_fields(schema, epoch, load_id, fresh_ms, keep_ms, record)
      end
      reply = #kept > 0 and STORED or INVALIDATED
      local change = {version_ms = tonumber(version_ms), version = version, has_value = #kept > 0}
      replace(key, fields, change, kept, keep_until)
      unheard.changed_at[key] = math.huge
    end
    replies[#replies + 1] = reply
  end
  return replies
end
