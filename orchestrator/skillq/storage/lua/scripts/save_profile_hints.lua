-- Replace the hints of a version.
--
-- ARGV: digest, hints as a JSON list ('' for none).
-- Invariant: a version that was deleted while it was profiled has no hints.
local digest, hints_json = ARGV[1], ARGV[2]
if hints_json == '' or call('EXISTS', PREFIX .. 'skill:' .. digest) == 0 then
  return call('HDEL', PREFIX .. 'hints', digest)
end
return call('HSET', PREFIX .. 'hints', digest, hints_json)
