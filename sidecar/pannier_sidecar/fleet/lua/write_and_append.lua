#!lua
-- Writes the values of the KEYS after the log's own, and logs those that changed. A full server
-- refuses it. The sidecar has checked each write against the log up to `heard`, and against its own
-- later entries whose nonces are in `applied`. This reads the rest.
-- Returns {epoch, position, previous nonce, each key's reply}, with position 0 if nothing was
-- logged. If only some keys changed, the entry's data follows.
local heard, applied, key_prefix, has_synced = unpack(ARGV, 9, 12)
local FIRST_KEY, AT, MOST_UNHEARD = 4, 13, 1000

local unheard = {changed_at = {}, invalidated = {}, versioned = {}}
if position_of(head) > tonumber(heard) then
  local entries = redis.call('XRANGE', log, '(' .. heard .. '-0', '+', 'COUNT', MOST_UNHEARD)
  for _, entry in ipairs(entries) do
    local text, position = entry[2][8] or '', position_of(entry)
    if not string.find(applied, entry[2][4] or '?', 1, true) then
      local is_json, change = pcall(cjson.decode, text)
      if is_json and type(change) == 'table' and change.namespace == namespace then
        unheard.all, unheard.tags = unheard.all or change.all, unheard.tags or change.tags
        for _, name in ipairs(change.keys or {}) do
          local key = key_prefix .. name
          unheard.changed_at[key] = position
          unheard.invalidated[key] = unheard.invalidated[key] or change.source ~= 'set'
          unheard.versioned[key] = unheard.versioned[key] or change.versions or change.min_versions
        end
      end
    end
  end
  unheard.is_partial = #entries == MOST_UNHEARD
end
unheard.must_hear = has_synced == '1' and {} or unheard.invalidated
if has_synced == '1' then
  -- A mark or delete that is still unheard was made after these writes arrived, so it counts as later.
  unheard.all, unheard.tags = false, false
else
  unheard.all = unheard.all or unheard.is_partial
end
-- Another epoch ends every value, as a mark of everything does.
unheard.all = unheard.all or head[2][2] ~= ARGV[AT + 1]

local replies, changed = write_values(FIRST_KEY, AT, unheard), {}
for index, reply in ipairs(replies) do
  if (type(reply) == 'table' and reply[1] or reply) <= INVALIDATED then
    changed[#changed + 1] = KEYS[FIRST_KEY + index - 1]
  end
end
if #changed == 0 then
  return {head[2][2], 0, '', replies}
elseif #changed < #replies then
  for index, key in ipairs(changed) do
    changed[index] = string.sub(key, #key_prefix + 1)
  end
  -- The keys are the entry's last field. Decoding it all would round its versions.
  data = string.sub(data, 1, select(2, string.find(data, ',"keys":[', 1, true)) - 1)
    .. cjson.encode(changed) .. '}'
end
local epoch, position, previous = log_change()
return {epoch, position, previous, replies, #changed < #replies and data or nil}
