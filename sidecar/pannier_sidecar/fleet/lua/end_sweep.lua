#!lua flags=allow-oom
-- Records a sweep. ARGV: its epoch, the position at which it began, whether it could be carried
-- out, whether it met an original that has tags, and the namespaces that it was for.
local head, position = read_head(), tonumber(ARGV[2])
if not head or head[2][2] ~= ARGV[1] then
  return 0
end
if ARGV[4] == '1' then
  redis.call('ZADD', marks, -1, 'h:')
end
for _, namespace in ipairs({'', unpack(ARGV, 5)}) do
  if mark_of('w:' .. namespace) <= position then
    redis.call('ZREM', marks, 'w:' .. namespace)
  end
  if namespace == '*' then
    redis.call('ZADD', marks, 'LT', digits(-position), 'r:')
    if ARGV[3] == '1' then
      redis.call('ZADD', marks, 'LT', digits(-position), 's:')
    end
  end
end
return 1
