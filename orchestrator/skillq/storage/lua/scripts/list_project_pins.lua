-- Read the projects' pins of a skill.
--
-- ARGV: skill name.
-- Returns projects and their pins, alternating.
return call('HGETALL', PREFIX .. 'pins:' .. ARGV[1])
