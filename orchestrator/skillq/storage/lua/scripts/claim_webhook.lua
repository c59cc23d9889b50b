-- Claim the webhook delivery that has been due for longest.
-- uses: loaders
--
-- ARGV: seconds until another worker may claim the same delivery.
-- Returns {job id, project, URL, result as JSON}; nil if no delivery is due; or {} after discarding
-- the delivery of a deleted job, in which case the caller should call again.

local lease_s = ARGV[1]
local job_id = range_by_max_score('webhooks', format_integer(NOW), 1)[1]
if not job_id then return nil end

local job = load_job(job_id)
if not job or not job.webhook or not FINAL_STATUSES[job.status] then
  call('ZREM', PREFIX .. 'webhooks', job_id)
  return {}
end
call('ZADD', PREFIX .. 'webhooks', format_integer(NOW + lease_s * SECOND), job_id)
local outcome = call('HGET', PREFIX .. 'data:' .. job_id, 'outcome')
return {job_id, job.project or 'operator', job.webhook, encode_result(job, outcome)}
