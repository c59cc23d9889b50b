-- Change some of a project's settings.
--
-- ARGV: project, then alternating field names and values (at least one pair).

call('HSET', PREFIX .. 'project:' .. ARGV[1], unpack(ARGV, 2))
