-- Carries out Sets. `Mode` in cache/ports.py says what condition each mode has. The sidecar has
-- checked it as far as it can, and sends a Set that failed it with an empty record.
-- `since` is the position after which a change of the key counts against the Set.

-- Whether an Invalidate deleted the key after a log position, by this server's clock.
local function was_deleted_after(hash, position, hold_off_ms)
  local held_until = parse_time(hash['1held'])
  return held_until > now and (held_until - hold_off_ms) * 1000 > tonumber(position)
end

-- Whether the key has lost a version that the log gave it, as it does when it is evicted.
-- Later writes may have given it a lower one since.
local function has_lost(hash, version)
  return is_below(parse_version(hash['1floor']) or '0', version)
    and is_below(parse_version(hash['1cached']) or '0', version)
end

-- Returns whether to store. The second result is a reply that sends the Set back to the sidecar.
local function check(key, hash, unheard, schema, epoch, hold_off_ms, mode, since, load_id, record, version, known)
  if record == '' then
    return false
  elseif mode == 'plain' and (unheard.is_partial or unheard.set_may_land[key]) then
    return false, RETRY -- If the sidecar has given up on this Set, it is not sent again.
  elseif mode == 'plain' then
    return not (was_deleted_after(hash, since, hold_off_ms)
      or (unheard.invalidated[key] and hold_off_ms ~= '0'))
  elseif mode == 'through' then
    local _, holder, _, _, expires_at = parse_lease(read_if_hash('HGET', key, '1l' .. schema))
    return holder == load_id and now < tonumber(expires_at)
  elseif must_catch_up(unheard, record, epoch, unheard.after and read_if_hash('HGET', key, '1m' .. schema)) then
    return false, RETRY
  elseif mode == 'authoritative' and since ~= '0' and unheard.must_hear[key] then
    return false, RETRY
  elseif mode == 'authoritative' and version ~= '0' and unheard.is_partial then
    return false, RETRY -- The entries that were not read may have a higher version.
  elseif mode == 'authoritative' then
    return true
  elseif not entry_nonce then
    return not unheard.is_partial and (unheard.changed_at[key] or 0) <= tonumber(since)
  end
  -- In a Cluster the key's last change may not be in the log yet. Only the sidecar can tell.
  local last_entry = parse_entry(hash['1entry'])
  if last_entry and last_entry ~= known then
    return false, {RETRY, last_entry}
  end
  -- A sidecar of release 0.1 names no entry, so its Invalidate is known only by its time.
  return last_entry or not was_deleted_after(hash, since, hold_off_ms)
end

-- From ARGV[at]: schema, epoch, version_ms and hold_off_ms, then eight for each key.
local function write_values(first_key, at, unheard)
  local schema, epoch, version_ms, hold_off_ms = unpack(ARGV, at, at + 3)
  local meta_field, value_field, replies = '1m' .. schema, '1v' .. schema, {}
  local change = {version_ms = version_ms + 0, version = '0', has_value = false}
  for index = first_key, #KEYS do
    local key, own = KEYS[index], at + 4 + 8 * (index - first_key)
    local mode, since, load_id, fresh_ms, keep_ms, record, version, known = unpack(ARGV, own, own + 7)
    local hash = survey(key)
    local may_store, reply =
      check(key, hash, unheard, schema, epoch, hold_off_ms, mode, since, load_id, record, version, known)
    if version ~= '0' and unheard.version[key] and has_lost(hash, unheard.version[key]) then
      reply = RETRY -- The sidecar must hear of that version, and judge the Set itself.
    end

    if (mode ~= 'through' and is_outdated(version, hash['1floor'], hash['1cached']))
      or (mode == 'reader' and not may_store) then
      reply = reply or UNCHANGED
    elseif not reply then
      local keep_until = may_store and now + keep_ms or now
      change.version, change.has_value = version, keep_until > now
      if change.has_value then
        local meta = format_meta(epoch, record, load_id, now, now + fresh_ms, keep_until)
        replace(key, hash, change, {meta_field, meta, value_field, record}, keep_until)
      else
        replace(key, hash, change, {}, now)
      end
      reply, unheard.changed_at[key] = change.has_value and STORED or INVALIDATED, math.huge
    end
    replies[index - first_key + 1] = reply
  end
  return replies
end
