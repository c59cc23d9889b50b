-- Lists the keys of schedules, without reading their inputs. It only reads.
--
-- ARGV: the prefix of the keys.
-- Returns the keys.

local key_prefix = ARGV[1]
local reply = {}
for _, key in ipairs(call('HKEYS', PREFIX .. 'schedules')) do
  if string.sub(key, 1, #key_prefix) == key_prefix then reply[#reply + 1] = key end
end
return reply
