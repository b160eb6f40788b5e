-- Renews or fills leases, or gives them back as ended, failed or uncacheable.
-- Each key's reply is 1 if its lease was still held.
local schema, lease_ms = ARGV[1], ARGV[2] + 0
local meta_field, value_field = '1m' .. schema, '1v' .. schema
local lease_field, background_field = '1l' .. schema, '1b' .. schema

-- Puts the key's expiry off. A key whose lease was its last field has been made anew, with none.
local function keep_for(key, milliseconds)
  if redis.call('PEXPIRE', key, digits(milliseconds), 'GT') == 0 then
    redis.call('PEXPIRE', key, digits(milliseconds), 'NX')
  end
end

-- Tells those who wait, and returns how many fields are left.
local function tidy(key, ending)
  local fields = redis.call('HKEYS', key)
  local left = #fields
  for index = 1, #fields do
    local field = fields[index]
    local kind = field ~= meta_field and field ~= value_field and field ~= '1next' and string.sub(field, 1, 2)
    if kind == '1w' then
      left = left - redis.call('HDEL', key, field)
      notify(string.sub(field, 3), ending, key)
    elseif kind == '1m' then
      -- Another schema's value would otherwise live for as long as the key is refreshed.
      local keep_until = select(6, parse_meta(redis.call('HGET', key, field)))
      if not keep_until or tonumber(keep_until) <= now then
        left = left - redis.call('HDEL', key, field, '1v' .. string.sub(field, 3))
      end
    end
  end
  return left
end

local function end_lease(key, load_id, action, fresh_ms, keep_ms, record, version)
  local lease = read_if_hash('HGET', key, lease_field)
  local epoch, holder, _, granted_at, expires_at = parse_lease(lease)
  if holder ~= load_id or now >= expires_at + 0 then
    return 0
  end

  if action == 'renew' then
    redis.call('HSET', key, lease_field, (string.gsub(lease, '%d+$', digits(now + lease_ms))))
    keep_for(key, lease_ms)
    return 1
  end

  -- Deleting first lets the rest run on a full server.
  redis.call('HDEL', key, lease_field, background_field)
  -- A sidecar that shares another's lease stores its value under an ID of its own.
  local value_id = action == 'fill' and load_id or string.match(action, '^fill as (%d+)$')
  if value_id then
    -- Counted from the grant, so that a fill that was slow to arrive does not outlive its TTL.
    local loaded_at = granted_at + 0
    local keep_until = loaded_at + keep_ms
    local meta = format_meta(epoch, record, value_id, loaded_at, loaded_at + fresh_ms, keep_until)
    redis.call('HSET', key, meta_field, meta, value_field, record)
    if version ~= '0' then
      redis.call('HSET', key, '1cached', version .. ' ' .. digits(keep_until))
    end
    keep_for(key, keep_until - now)
    tidy(key, 'ended')
    return 1
  end

  if action == 'uncacheable' then
    redis.call('HDEL', key, '1next', meta_field, value_field)
  end
  local next_lease_at = tidy(key, action) == 1 and redis.call('HGET', key, '1next')
  if next_lease_at then
    redis.call('PEXPIRE', key, digits(parse_time(next_lease_at) - now))
  end
  return 1
end

local replies = {}
for index = 1, #KEYS do
  replies[index] = end_lease(KEYS[index], unpack(ARGV, 6 * index - 3, 6 * index + 2))
end
return replies
