-- List the manifest of each skill's latest version.
--
-- ARGV: 1 to list only workflows, or 0 to list every skill.
-- Returns {manifest JSON, ...}, in no particular order.

local only_workflows = ARGV[1] == '1'

local names = only_workflows and call('SMEMBERS', PREFIX .. 'workflows') or call('HKEYS', PREFIX .. 'names')
local manifests = {}
for i, name in ipairs(names) do
  local digest = call('HGET', PREFIX .. 'names', name)
  manifests[i] = call('HGET', PREFIX .. 'skill:' .. digest, 'manifest')
end
return manifests
