-- Change a blob's URL in every hash that references it.
-- uses: blob_references
--
-- ARGV: the old URL, the new URL
local MAX_REFERENCE_OVERHEAD = 200 -- Bytes that a reference has besides its URL. Longer fields are not read.
local old_url, new_url = ARGV[1], ARGV[2]
local blobs_key = PREFIX .. 'blobs'
local references_key = PREFIX .. 'blob:' .. old_url

for _, key in ipairs(call('SMEMBERS', references_key)) do
  call('HDEL', PREFIX .. key, 'blob ' .. old_url)
  for _, field in ipairs(call('HKEYS', PREFIX .. key)) do
    if call('HSTRLEN', PREFIX .. key, field) < #old_url + MAX_REFERENCE_OVERHEAD then
      local header, url = string.match(call('HGET', PREFIX .. key, field), '^(\255skillq:blob:%d+ %x+ )(.*)')
      if url == old_url then store_file(key, field, header .. new_url) end
    end
  end
end
call('DEL', references_key)
call('ZADD', blobs_key, call('ZSCORE', blobs_key, old_url) or format_integer(NOW), new_url)
return call('ZREM', blobs_key, old_url)
