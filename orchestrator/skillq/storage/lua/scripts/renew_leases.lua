-- Renews leases, stores the progress of their jobs, and lists the jobs that must stop.
-- uses: job_state
--
-- ARGV: the lease duration in seconds, the tokens separated by spaces, then for each progress report: a token, a job
--       id, the progress as JSON.
-- Returns {token, ''} for each revoked lease, and {token, job id} for each job that a valid lease no longer owns.
-- Invariant: a revoked lease is never renewed.

local lease_s, tokens = ARGV[1], split_words(ARGV[2])

local function is_job_leased(token, id)
  local status, job_token = unpack(call('HMGET', PREFIX .. JOB_PREFIX .. id, 'status', 'token'))
  return lease_owns_job(token, {status = status, token = job_token})
end

local reply = {}
for _, token in ipairs(tokens) do
  local job_ids = call('HGET', PREFIX .. 'lease:' .. token, 'jobs')
  if job_ids then
    extend_lease(token, lease_s)
    for _, id in ipairs(split_words(job_ids)) do
      if not is_job_leased(token, id) then reply[#reply + 1] = {token, id} end
    end
  else
    reply[#reply + 1] = {token, ''}
  end
end
for index = 3, #ARGV, 3 do
  local token, id, progress_json = unpack(ARGV, index, index + 2)
  if is_job_leased(token, id) then call('HSET', PREFIX .. JOB_DATA_PREFIX .. id, 'progress', progress_json) end
end
return reply
