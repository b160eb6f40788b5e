#!lua flags=no-writes
-- Returns {min_version, waiting sidecars, {load_id, age, time left}}. The last is about the lease,
-- and is empty if there is none.
local key, schema, epoch = KEYS[1], ARGV[1], ARGV[2]
local reply = {'0', 0, {}}
local fields = read_if_hash('HMGET', key, '1l' .. schema, '1floor')
if not fields then
  return {reply}
end

reply[1] = parse_version(fields[2]) or '0'
for _, field in ipairs(redis.call('HKEYS', key)) do
  if string.sub(field, 1, 2) == '1w' then
    reply[2] = reply[2] + 1
  end
end
local lease_epoch, holder, _, granted_at, expires_at = parse_lease(fields[1])
if lease_epoch == epoch and now < tonumber(expires_at) then
  reply[3] = {holder, now - granted_at, expires_at - now}
end
return {reply}
