-- One key is one hash, so that a delete or an eviction takes its values and leases together.
--   1m<schema>  "epoch position load_id loaded_at fresh_until keep_until"
--   1v<schema>  the encoded record
--   1l<schema>  "epoch load_id position granted_at expires_at"
--   1w<inbox>   a sidecar that waits for a load
--   1b<schema>  the inbox of the lease's holder, while its load is a background one
--   1floor      "version expires_at": the least version that may be cached
--   1cached     "version expires_at": the last version that was cached, which outlives its value
--   1through    "version expires_at": the version that the lease's holder is writing through
--   1held       until when Sets are held off
--   1entry      "nonce expires_at": in a Cluster, the log entry of the key's last change
--   1next       the earliest time of the next lease
-- The leading 1 is the format. Times are milliseconds on this server's clock.
-- A value's epoch is the one in its 1m field. The position there is copied from the record.
-- Redis packs a hash into one block while no field is over 64 bytes. A counter's 1m just fits: an
-- epoch has 8 digits, its load ID at most 8, and its loaded_at is 0, which no original needs.

local function parse_meta(text)
  return string.match(text or '', '^(%x+) (%d+) (%d+) (%d+) (%d+) (%d+)$')
end

-- The 1m field of a record, which fleet/records.py lays out. Its position begins at byte 23.
local function format_meta(epoch, record, load_id, loaded_at, fresh_until, keep_until)
  local position = struct.unpack('<I8', record, 23)
  return epoch .. ' ' .. digits(position) .. ' ' .. load_id .. ' '
    .. digits(loaded_at) .. ' ' .. digits(fresh_until) .. ' ' .. digits(keep_until)
end

-- An original has the state MUST_REVALIDATE in byte 6, and no load time in bytes 31 to 34.
local function is_original(record)
  return string.byte(record, 6) == 2 and string.sub(record, 31, 34) == '\0\0\0\0'
end

local function parse_lease(text)
  return string.match(text or '', '^(%x+) (%d+) (%d+) (%d+) (%d+)$')
end

local function parse_version(text)
  local version, expires_at = string.match(text or '', '^(%d+) (%d+)$')
  if version and tonumber(expires_at) > now then
    return version, tonumber(expires_at)
  end
end

local function parse_time(text)
  return text and #text == 13 and (string.match(text, '^%d+$') or 0) + 0 or 0
end

-- Runs a command that reads a hash. Returns nothing if the key is not one.
local function read_if_hash(...)
  local reply = redis.pcall(...)
  if not (reply and reply.err) then
    return reply
  elseif not string.find(reply.err, 'WRONGTYPE', 1, true) then
    error(reply)
  end
end

-- Tells a sidecar something about the key's load, as "<notification>:<namespace>:<key>".
local function notify(inbox, notification, key)
  redis.pcall('PUBLISH', inbox, notification .. ':' .. string.match(key, '@(.*)'))
end
