-- Reads schedules, in the order of their next firing. It only reads.
--
-- ARGV: the prefix of their keys.
-- Returns for each {the schedule as JSON, the time of its next firing, its latest job id or error, or nil}.

local key_prefix = ARGV[1]
local firings = call('ZRANGE', PREFIX .. 'schedules:next', 0, -1, 'WITHSCORES')
local reply = {}
for index = 1, #firings, 2 do
  local key, next_firing = firings[index], firings[index + 1]
  if string.sub(key, 1, #key_prefix) == key_prefix then
    local last_outcome = call('HGET', PREFIX .. 'schedules:last', key)
    reply[#reply + 1] = {call('HGET', PREFIX .. 'schedules', key), next_firing, last_outcome}
  end
end
return reply
