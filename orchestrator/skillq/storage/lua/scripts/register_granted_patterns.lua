-- Add to the skill name patterns for which some worker has had grants.
--
-- ARGV: zero or more patterns.
-- Returns all registered patterns.

if ARGV[1] then call('SADD', PREFIX .. 'granted', unpack(ARGV)) end
return call('SMEMBERS', PREFIX .. 'granted')
