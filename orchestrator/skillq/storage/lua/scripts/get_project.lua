-- Read a project's settings.
--
-- ARGV: project.
-- Returns alternating field names and values; empty for a project with the default settings.

return call('HGETALL', PREFIX .. 'project:' .. ARGV[1])
