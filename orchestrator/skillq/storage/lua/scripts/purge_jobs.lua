-- Deletes a batch of finished jobs before their retention ends, the oldest first.
-- uses: retention
--
-- ARGV: a final status, the minimum age in seconds, the number of index entries to skip.
-- Returns {the number of deleted jobs, the number of entries to skip in the next call, 1 if there may be more}.
-- Invariant: a job that an open request needs is kept.

local status, min_age_s, skipped_count = ARGV[1], ARGV[2], tonumber(ARGV[3])
assert(FINAL_STATUSES[status])
local index_key = PREFIX .. 'jobs:' .. status
local ids = call('ZRANGE', index_key, skipped_count, skipped_count + EXPIRY_BATCH_SIZE - 1)
local has_more = #ids == EXPIRY_BATCH_SIZE
local deleted_count = 0
for _, id in ipairs(ids) do
  local job = load_job(id)
  local is_too_recent = job and job.changed + min_age_s * SECOND > NOW
  if is_too_recent or is_expiry_batch_full() then
    has_more = is_expiry_batch_full()
    break
  elseif not job then
    call('ZREM', index_key, id)
  elseif has_dependent_job(job) and call('TTL', PREFIX .. JOB_PREFIX .. id) == -1 then
    skipped_count = skipped_count + 1 -- It has no expiry, so the job that depends on it is open.
  else
    delete_job(job)
    deleted_count = deleted_count + 1
  end
end
return {deleted_count, skipped_count, (has_more or continue_expiring()) and 1 or 0}
