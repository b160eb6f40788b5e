#!lua
-- Writes the values of the KEYS after the log's own, and logs those that changed. A full server
-- refuses it. The sidecar has checked each write against the log up to `heard`, and against its own
-- later entries whose nonces are in `applied`. This reads the rest.
-- Returns {epoch, position, previous nonce, each key's reply}, with position 0 if nothing was
-- logged. If only some keys changed, the entry's data follows.
local heard, applied, key_prefix, has_synced = unpack(ARGV, 9, 12)
local FIRST_KEY, AT, MOST_UNHEARD = 4, 13, 1000

-- Decodes an entry with its fields' numbers as text, since cjson would round a large version.
-- Escaped quotes are first spelled another way, so that each quote begins or ends a string.
local function decode_exactly(text)
  text = string.gsub(text, '\\(.)', {['"'] = '\\u0022'})
  text = string.gsub(text, '("[^"]*":?)([%d.eE+-]*)', function(name, number)
    return number ~= '' and name .. '"' .. number .. '"'
  end)
  return cjson.decode(text)
end

-- Returns the higher of `version`, if there is one, and the one that `versions` has for the name.
local function highest(version, versions, name)
  local other = type(versions) == 'table' and versions[name]
  return type(other) == 'string' and is_below(version or '0', other) and other or version
end

local unheard =
  {changed_at = {}, invalidated = {}, version = {}, set_may_land = {}, must_hear = {}, all = false}
if head_position > heard + 0 then
  local keys_by_name = {}
  for index = FIRST_KEY, #KEYS do
    keys_by_name[string.sub(KEYS[index], #key_prefix + 1)] = KEYS[index]
  end
  -- The first is the entry at `heard`, unless the log has been trimmed past it.
  local entries = redis.call('XRANGE', log, heard .. '-0', '+', 'COUNT', digits(MOST_UNHEARD))
  local is_trimmed = position_of(entries[1]) > heard + 0
  for index, entry in ipairs(entries) do
    if (index > 1 or is_trimmed) and not string.find(applied, entry[2][4] or '?', 1, true) then
      local position, is_json, change = position_of(entry), pcall(cjson.decode, entry[2][8] or '')
      if is_json and type(change) == 'table' and change.namespace == namespace then
        unheard.all, unheard.tags = unheard.all or change.all, unheard.tags or change.tags
        local exact
        for _, name in ipairs(change.keys or {}) do
          local key = keys_by_name[name]
          if key then
            unheard.changed_at[key] = position
            unheard.invalidated[key] = unheard.invalidated[key] or change.source ~= 'set'
            unheard.set_may_land[key] = unheard.set_may_land[key] or change.set_may_land
          end
          if key and (change.versions or change.min_versions) then
            exact = exact or decode_exactly(entry[2][8])
            unheard.version[key] =
              highest(highest(unheard.version[key], exact.versions, name), exact.min_versions, name)
          end
        end
      end
    end
  end
  unheard.is_partial = is_trimmed or #entries == MOST_UNHEARD
end
if has_synced == '1' then
  -- A mark or delete that is still unheard was made after these writes arrived, so it counts as later.
  unheard.all, unheard.tags = false, false
else
  unheard.all, unheard.must_hear = unheard.all or unheard.is_partial, unheard.invalidated
end
-- Another epoch ends every value, as a mark of everything does.
unheard.all = unheard.all or head[2][2] ~= ARGV[AT + 1]

local replies, changed = write_values(FIRST_KEY, AT, unheard), {}
for index = 1, #replies do
  local reply = replies[index]
  if reply == STORED or (type(reply) == 'table' and reply[1] or reply) <= INVALIDATED then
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
