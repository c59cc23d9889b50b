-- Replace a project's tuning of a skill, by compare-and-set.
--
-- ARGV: project, skill name, the expected tuning as JSON ('' for none), the new tuning as JSON,
--       '1' if the new tuning has an active experiment.
-- Returns 1 if the new tuning is stored, by this call or by an earlier one, and else 0.
-- Invariant: a tuning replaces only the tuning that it was computed from.
local project, name, expected_json, new_json, has_experiment = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5] == '1'
local tunings_key = PREFIX .. 'tunings:' .. project
local stored_json = call('HGET', tunings_key, name) or ''
if stored_json ~= expected_json then return stored_json == new_json and 1 or 0 end

call('HSET', tunings_key, name, new_json)
local experiment_calls_key = PREFIX .. 'after:' .. project .. ':' .. name
call('DEL', experiment_calls_key)
if has_experiment then
  call('RPUSH', experiment_calls_key, format_integer(NOW))
  call('SADD', PREFIX .. 'tuning', project .. ' ' .. name)
else
  call('SREM', PREFIX .. 'tuning', project .. ' ' .. name)
end
bump_catalog_revision()
return 1
