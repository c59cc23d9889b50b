-- Read a project's tuning of a skill, and its logged calls of that skill.
--
-- ARGV: project, skill name.
-- Returns {the tuning as JSON or '', the latest calls, the calls since the active experiment started}.
local project, name = ARGV[1], ARGV[2]
return {
  call('HGET', PREFIX .. 'tunings:' .. project, name) or '',
  call('LRANGE', PREFIX .. 'log:' .. project .. ':' .. name, 0, -1),
  call('LRANGE', PREFIX .. 'after:' .. project .. ':' .. name, 1, -1), -- Element 0 is the experiment's start time.
}
