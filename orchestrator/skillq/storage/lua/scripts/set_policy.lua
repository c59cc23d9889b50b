-- Changes the cluster policy.
-- uses: loaders
--
-- ARGV: 'merge', 'replace' (also delete the other settings) or 'restore' (set only absent ones), then a name and a
--       value for each setting. An empty value deletes the setting.
-- Returns the names and values of all fields of the policy, alternating.
-- Invariant: `policy_version` changes whenever a setting does, and `policy_id` only if Redis has lost the policy.

local METADATA_FIELDS = {policy_id = true, policy_version = true, spans_until = true}

local mode = ARGV[1]
local policy_key = PREFIX .. POLICY_KEY
local old_values = read_hash(POLICY_KEY) or {}
local old_retention_s = {}
for status in pairs(FINAL_STATUSES) do old_retention_s[status] = get_retention_s(status) end

local new_values = {}
if mode == 'replace' then
  for name in pairs(old_values) do
    if not METADATA_FIELDS[name] then new_values[name] = '' end
  end
end
for index = 2, #ARGV, 2 do
  local name, value = ARGV[index], ARGV[index + 1]
  if mode ~= 'restore' or not old_values[name] then new_values[name] = value end
end

local has_changed = call('HSETNX', policy_key, 'policy_id', format_integer(NOW)) == 1
for name, value in pairs(new_values) do
  if value == '' then call('HDEL', policy_key, name) else call('HSET', policy_key, name, value) end
  has_changed = has_changed or value ~= (old_values[name] or '')
end
if has_changed then call('HSET', policy_key, 'policy_version', format_integer(NOW)) end

-- The following sweeps apply a raised retention to the stored jobs, starting at this cursor.
cached_policy_settings = nil
for status in pairs(FINAL_STATUSES) do
  if get_retention_s(status) > old_retention_s[status] then
    call('HSET', PREFIX .. SWEEP_STATE_KEY, 'extend:' .. status, 0)
  end
end
return call('HGETALL', policy_key)
