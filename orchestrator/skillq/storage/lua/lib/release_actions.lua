-- Shared by the scripts that change which version of a skill runs. releases/release_actions.py calls them.
-- uses: quotas_and_audit loaders catalog_versions

-- Returns whether `name` is published and, unless `stage` is '', has a canary whose stage started at that time.
local function is_current_stage(name, stage)
  if call('HEXISTS', PREFIX .. 'names', name) == 0 then return false end
  local canary = load_canary(name)
  return stage == '' or (canary and canary.since == stage)
end

local function is_canary_version(name, digest)
  local canary = load_canary(name)
  return canary and canary.canary == digest
end

-- `actor` has the fields `project` and `bearer` (a token's id), or neither for the operator.
local function audit_release_action(actor, action, name, digest)
  local detail = action .. ' ' .. load_skill(digest).version
  append_audit_entry(actor.project, actor.bearer, 'publish', 'skill', name, 'detail', detail)
end
