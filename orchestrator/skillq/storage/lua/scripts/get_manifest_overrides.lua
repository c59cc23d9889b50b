-- Read the overrides that apply to the manifests that a project sees.
--
-- ARGV: the project.
-- Returns {{digest, hints JSON, ...}, {skill name, tuning JSON, ...}}. The hints are shared by all projects.

local project = ARGV[1]

return {call('HGETALL', PREFIX .. 'hints'), call('HGETALL', PREFIX .. 'tunings:' .. project)}
