-- Start a new stage of a canary, with a larger share of the calls.
-- uses: release_actions
--
-- ARGV: skill name, start time of the evaluated stage, new percentage, actor as JSON, detail for the history.
-- Returns 1, or 0 if that stage has ended.
local name, stage, percent, actor, detail = ARGV[1], ARGV[2], tonumber(ARGV[3]), cjson.decode(ARGV[4]), ARGV[5]
if not is_current_stage(name, stage) then return 0 end

local canary = load_canary(name)
canary.percent = percent
start_canary_stage(name, canary)
append_release_event(canary.canary, 'widened', actor.by, detail)
audit_release_action(actor, 'widen', name, canary.canary)
return 1
