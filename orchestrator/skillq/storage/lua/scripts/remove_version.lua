-- Remove one version of a skill, so that it can no longer be pinned. A later sweep deletes its bundle.
-- uses: release_actions
--
-- ARGV: skill name, digest, the projects' pins as the caller checked them (space-separated), actor as JSON.
-- Returns 1, or 0 if the version is already removed.
-- Invariant: the latest version, the canary and a version that a project's pin needs are never removed.
local name, digest, checked_pins, actor = ARGV[1], ARGV[2], ARGV[3], cjson.decode(ARGV[4])
local latest_digest = call('HGET', PREFIX .. 'names', name)
if not latest_digest then return 0 end

local skill = load_skill(digest)
local have_pins_changed = checked_pins ~= table.concat(call('HVALS', PREFIX .. 'pins:' .. name), ' ')
if digest == latest_digest or is_canary_version(name, digest) or is_pinned(skill) or have_pins_changed then
  raise_error('CONFLICT', name .. ' ' .. skill.version .. ' is the latest version, a canary, or pinned by a project.')
end
if call('HDEL', PREFIX .. 'versions:' .. name, skill.version) == 0 then return 0 end

local previous_digests = string.gsub(table.concat(get_previous_digests(name), ' '), digest, '')
call('HSET', PREFIX .. 'release:' .. name, 'before', previous_digests)
bump_catalog_revision()
retire_version(digest)
append_release_event(digest, 'removed', actor.by)
audit_release_action(actor, 'drop', name, digest)
return 1
