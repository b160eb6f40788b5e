#!lua flags=allow-oom
-- In a Cluster: deletes values, ahead of the entry that logs it. A replay names no entry.
entry_nonce, entry_ms = ARGV[1] ~= '' and ARGV[1] or nil, tonumber(ARGV[2])
delete_values(1, 3)
local replies = {}
for index = 1, #KEYS do
  replies[index] = INVALIDATED
end
return replies
