-- Delete the cached embeddings that search no longer uses.
--
-- ARGV: the key of a hash without the prefix, the fields to keep (space-separated).
local key, is_in_use = PREFIX .. ARGV[1], split_to_set(ARGV[2])
for _, field in ipairs(call('HKEYS', key)) do
  if not is_in_use[field] then call('HDEL', key, field) end
end
return 1
