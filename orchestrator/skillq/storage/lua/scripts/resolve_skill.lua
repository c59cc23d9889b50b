-- Find a skill by its name or an alias, and read all that determines which of its versions runs.
-- uses: loaders
--
-- ARGV: the name, the name as `fold_name` normalizes it, the caller's project.
-- Returns {catalog revision, {matching name, ...}}. If exactly one name matches, these follow:
--   the latest digest; {version, digest, ...}; the release hash as {field, value, ...};
--   the project's pin or ''; the canary's digest or ''; its percentage of calls; the project's tuning JSON or nil.

local requested_name, folded_name, project = ARGV[1], ARGV[2], ARGV[3]

local names = {requested_name}
if call('HEXISTS', PREFIX .. 'names', requested_name) == 0 then
  names = split_words(call('HGET', PREFIX .. 'aliases', folded_name))
end
local revision = call('GET', PREFIX .. 'revision') or ''
if #names ~= 1 then return {revision, names} end

local name = names[1]
local canary = load_canary(name) or {canary = '', percent = 0}
local is_withdrawn = canary.canary ~= '' and is_canary_withdrawn(canary.canary)
return {
  revision,
  names,
  call('HGET', PREFIX .. 'names', name),
  call('HGETALL', PREFIX .. 'versions:' .. name),
  call('HGETALL', PREFIX .. 'release:' .. name),
  call('HGET', PREFIX .. 'pins:' .. name, project) or '',
  canary.canary,
  is_withdrawn and '0' or tostring(canary.percent), -- As a string, because Redis truncates a Lua number.
  call('HGET', PREFIX .. 'tunings:' .. project, name),
}
