-- Read one page of the jobs that await approval, longest wait first.
--
-- ARGV: project ('' for all), the time after which to start, the page size (0 for all that one call scans).
-- Returns {the time after which the next page starts, or '' on the last page; job ids}.
local MAX_SCANNED_JOBS = 2000
local project, after_time, limit = ARGV[1], ARGV[2], tonumber(ARGV[3])
local index_key = PREFIX .. 'jobs:waiting' .. (project ~= '' and '@' .. project or '')
local waiting_ids = call('ZRANGE', index_key, '(' .. after_time, '+inf', 'BYSCORE', 'LIMIT', 0, MAX_SCANNED_JOBS + 1)
local job_ids = {}
for i, job_id in ipairs(waiting_ids) do
  -- A workflow also has the status `waiting` while one of its steps awaits approval, but lacks this field.
  local needs_approval = call('HEXISTS', PREFIX .. 'job:' .. job_id, 'asking') == 1
  local is_page_full = limit > 0 and #job_ids == limit
  if i > MAX_SCANNED_JOBS or (needs_approval and is_page_full) then
    return {format_integer(tonumber(call('ZSCORE', index_key, waiting_ids[i - 1]))), job_ids}
  end
  if needs_approval then job_ids[#job_ids + 1] = job_id end
end
return {'', job_ids}
