-- Read the manifests of some skill versions.
--
-- ARGV: their digests.
-- Returns, for each digest, the manifest JSON, or nil if that version is no longer stored.

local manifests = {}
for i, digest in ipairs(ARGV) do manifests[i] = call('HGET', PREFIX .. 'skill:' .. digest, 'manifest') end
return manifests
