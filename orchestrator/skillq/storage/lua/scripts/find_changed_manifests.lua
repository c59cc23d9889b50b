-- Find the manifests that a publish would replace.
--
-- ARGV: for each skill, its name and the hash of its new manifest.
-- Returns for each skill the manifest of its latest version, or nil if that has the same hash or does not exist.
local manifests = {}
for i = 1, #ARGV, 2 do
  local name, manifest_hash = ARGV[i], ARGV[i + 1]
  local key = PREFIX .. 'skill:' .. (call('HGET', PREFIX .. 'names', name) or '')
  manifests[#manifests + 1] = call('HGET', key, 'stamp') ~= manifest_hash and call('HGET', key, 'manifest')
end
return manifests
