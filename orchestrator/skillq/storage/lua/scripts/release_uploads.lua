-- Refund the quota cost of uploads that a job has claimed, and let them expire soon.
--
-- ARGV: project, then the SHA-256 of each upload.

local GRACE_PERIOD_S = 60 -- A repeated request, or another job with the same file, may still need the upload.

local project = ARGV[1]
local total_cost_key = PREFIX .. 'uploaded:' .. project
for index = 2, #ARGV do
  local upload_key = PREFIX .. 'upload:' .. project .. ':' .. ARGV[index]
  local cost_bytes = call('HGET', upload_key, 'weight')
  if cost_bytes and call('DECRBY', total_cost_key, cost_bytes) <= 0 then call('DEL', total_cost_key) end
  call('HDEL', upload_key, 'weight')
  call('EXPIRE', upload_key, GRACE_PERIOD_S)
end
