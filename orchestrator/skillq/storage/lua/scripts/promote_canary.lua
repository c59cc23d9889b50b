-- Make a canary the latest version.
-- uses: release_actions
--
-- ARGV: skill name, the canary's digest, start time of the evaluated stage ('' for any), actor as JSON,
--       detail for the history.
-- Returns 1, or 0 if that version is not the canary or that stage has ended.
local name, digest, stage, actor, detail = ARGV[1], ARGV[2], ARGV[3], cjson.decode(ARGV[4]), ARGV[5]
if not (is_current_stage(name, stage) and is_canary_version(name, digest)) then return 0 end

switch_latest_version(digest)
append_release_event(digest, 'promoted', actor.by, detail)
audit_release_action(actor, 'promote', name, digest)
return 1
