-- List the manifest hash and the digest of each skill's latest version.
--
-- Returns 'HASH DIGEST HASH DIGEST ...' as one string, which a client parses faster than a long array.

local entries = {}
for i, digest in ipairs(call('HVALS', PREFIX .. 'names')) do
  entries[i] = call('HGET', PREFIX .. 'skill:' .. digest, 'stamp') .. ' ' .. digest
end
return table.concat(entries, ' ')
