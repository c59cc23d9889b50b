-- Stop routing calls to a function's canary, until a worker registers that version again.
-- uses: release_actions
--
-- ARGV: skill name, the canary's digest, start time of the evaluated stage.
-- Returns 1, or 0 if that stage has ended.
local name, digest, stage = ARGV[1], ARGV[2], ARGV[3]
if not is_current_stage(name, stage) then return 0 end

call('HDEL', PREFIX .. 'skill:' .. digest, 'was_served')
bump_catalog_revision()
return 1
