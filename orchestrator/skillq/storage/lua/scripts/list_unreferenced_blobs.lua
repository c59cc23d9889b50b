-- Check the blobs that are due, and return the URLs of those that no key references.
-- uses: blob_references
--
-- The score in `blobs` is the time of a blob's next check. A returned blob stays listed until confirm_blob_deleted.lua
-- removes it, so a deletion that fails is repeated.
local BATCH_SIZE = 100
local TTL_OF_MISSING_KEY = -2

local unreferenced_urls = {}
for _, url in ipairs(range_by_max_score('blobs', format_integer(NOW), BATCH_SIZE)) do
  local references_key = PREFIX .. 'blob:' .. url
  local next_check_s = BLOB_CHECK_INTERVAL_S
  for _, key in ipairs(call('SMEMBERS', references_key)) do
    local ttl_s = call('TTL', PREFIX .. key)
    if ttl_s == TTL_OF_MISSING_KEY then
      call('SREM', references_key, key)
    elseif ttl_s >= 0 then
      next_check_s = math.min(next_check_s, ttl_s + 1)
    end
  end
  if call('EXISTS', references_key) == 0 then unreferenced_urls[#unreferenced_urls + 1] = url end
  call('ZADD', PREFIX .. 'blobs', format_integer(NOW + next_check_s * SECOND), url)
end
return unreferenced_urls
