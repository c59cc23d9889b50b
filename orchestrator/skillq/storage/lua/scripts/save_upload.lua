-- Store an uploaded file until a job claims it, and charge it to the project's upload quota.
-- uses: blob_references
--
-- ARGV: project, SHA-256, packed content, time to live in seconds, quota cost in bytes, the project's quota in bytes.
-- Returns 1 if the upload refers to this content, or 0 if it refers to an earlier blob with the same SHA-256.
-- Invariant: an unclaimed file is charged once, however often it is uploaded.

local project, sha256, content, ttl_s, cost_bytes, quota_bytes = unpack(ARGV)
local upload_key = 'upload:' .. project .. ':' .. sha256
local total_cost_key = PREFIX .. 'uploaded:' .. project

if call('HEXISTS', PREFIX .. upload_key, 'weight') == 1 then
  call('EXPIRE', PREFIX .. upload_key, ttl_s)
  return call('HGET', PREFIX .. upload_key, 'content') == content and 1 or 0
end
if get_free_bytes(SUBMIT_MEMORY_FRACTION) < 2 * #content then
  raise_error('OVERLOADED', 'Redis has too little free memory for a file of ' .. #content .. ' bytes. Try later.')
end
if tonumber(call('GET', total_cost_key) or 0) + cost_bytes > tonumber(quota_bytes) then
  raise_error('RATE_LIMITED', 'This project has reached its quota of ' .. quota_bytes ..
    ' bytes for uploads that no job has claimed yet.')
end
call('INCRBY', total_cost_key, cost_bytes)
call('EXPIRE', total_cost_key, ttl_s, 'NX')
store_file(upload_key, 'content', content)
call('HSET', PREFIX .. upload_key, 'weight', cost_bytes)
call('EXPIRE', PREFIX .. upload_key, ttl_s)
return 1
