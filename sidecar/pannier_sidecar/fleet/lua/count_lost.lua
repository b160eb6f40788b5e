#!lua flags=no-writes
-- ARGV: positions and nonces, newest first. A log loses its newest entries, so this returns
-- how many are lost before one is found. An entry that was trimmed is not lost.
local first = redis.call('XRANGE', log, '-', '+', 'COUNT', 1)[1]
for index = 1, #ARGV, 2 do
  local id = ARGV[index] .. '-0'
  local entry = redis.call('XRANGE', log, id, id)[1]
  if (entry and entry[2][4] == ARGV[index + 1]) or tonumber(ARGV[index]) < position_of(first) then
    return (index - 1) / 2
  end
end
return #ARGV / 2
