-- Begins a write-through: deletes the key's values and takes its lease from whoever has it.
-- With a load ID of 0 it only compares versions. The reply is 0 if the key has a higher one.
local key, schema, epoch, position, lease_ms, version_ms, load_id, version = KEYS[1], unpack(ARGV)
local hash = survey(key)
if is_outdated(version, hash['1floor'], hash['1cached'])
  or is_outdated(version, read_if_hash('HGET', key, '1through')) then
  return {0}
end

if load_id ~= '0' then
  -- A full Redis refuses a script only at its first write, and never refuses a delete.
  local probe = redis.pcall('HSET', key, '1through', '')
  if type(probe) == 'table' and not string.find(probe.err, 'WRONGTYPE', 1, true) then
    return probe
  end
  local expires_at = digits(now + lease_ms)
  local lease = table.concat({epoch, load_id, position, digits(now), expires_at}, ' ')
  local kept = {'1l' .. schema, lease, '1through', version .. ' ' .. expires_at}
  replace(key, hash, {version_ms = tonumber(version_ms)}, kept, now + lease_ms)
end
return {1}
