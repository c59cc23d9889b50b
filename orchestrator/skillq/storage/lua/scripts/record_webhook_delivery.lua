-- Record the outcome of a webhook delivery on its job, and schedule the next attempt if there is one.
-- uses: loaders
--
-- ARGV: job id, status text, '1' if the delivery should be retried.

local RETRY_DELAYS_S = {2, 10, 60, 300, 1800, 3600, 3600 * 4, 3600 * 12}

local job_id, status_text, should_retry = ARGV[1], ARGV[2], ARGV[3] == '1'
local job_key = PREFIX .. 'job:' .. job_id
local job = load_job(job_id)
if not job or not job.webhook or not FINAL_STATUSES[job.status] then
  call('ZREM', PREFIX .. 'webhooks', job_id)
  return
end

local retry_delay_s = should_retry and RETRY_DELAYS_S[call('HINCRBY', job_key, 'webhook_tries', 1)]
if retry_delay_s then
  call('HSET', job_key, 'webhook_status', status_text .. '; it will be tried again')
  call('ZADD', PREFIX .. 'webhooks', 'XX', format_integer(NOW + retry_delay_s * SECOND), job_id)
else
  call('HSET', job_key, 'webhook_status', status_text)
  call('ZREM', PREFIX .. 'webhooks', job_id)
end
