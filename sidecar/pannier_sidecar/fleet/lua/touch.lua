#!lua flags=no-writes
-- Counts as a use of each of the KEYS, for Redis's eviction policy.
redis.call('TOUCH', unpack(KEYS))
local replies = {}
for index = 1, #KEYS do
  replies[index] = 1
end
return replies
