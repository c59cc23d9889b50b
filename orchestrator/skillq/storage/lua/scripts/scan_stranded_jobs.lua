-- Reads one page of a subqueue for the jobs of a version that no worker can run, and fails those that have waited
-- longer than the policy's `unserved_s`.
-- uses: job_hierarchy blockers
--
-- ARGV: the digest, the subqueue, the sequence number to start after, the digests of the candidate versions separated
--       by spaces, the error code and the message for a job that fails.
-- Returns {the sequence number to continue after, or '' at the end, then {the record as JSON, the input} for each job
--          that has not been checked against these candidates}.
-- Invariant: a job fails here only after every candidate has rejected it.

local PAGE_SIZE = 500
local MAX_REPLY_BYTES = 4 * 1048576
local STRANDED_TTL_S = 30

local digest, subqueue, cursor, candidates, code, message = unpack(ARGV)
if is_runnable(digest) then return {''} end

local stranded_key = PREFIX .. 'stranded:' .. digest
call('HSETNX', stranded_key, 'since', format_integer(NOW))
call('HSET', stranded_key, 'message', message)
call('EXPIRE', stranded_key, STRANDED_TTL_S)
local stranded_since = tonumber(call('HGET', stranded_key, 'since'))
local timeout_s = get_policy_settings().unserved_s

local page = call('ZRANGE', PREFIX .. 'queued:' .. subqueue, '(' .. cursor, '+inf', 'BYSCORE',
  'LIMIT', 0, PAGE_SIZE, 'WITHSCORES')
local reply, byte_count = {''}, 0
for index = 1, #page, 2 do
  local id = page[index]
  local job = call('HGET', PREFIX .. JOB_PREFIX .. id, 'digest') == digest and load_job(id)
  if job and job.status == 'queued' then
    if candidates ~= '' and job.rejected_by ~= candidates then -- reassign_stranded_jobs.lua sets `rejected_by`.
      local input = expand_shared_values(job, call('HGET', PREFIX .. JOB_DATA_PREFIX .. id, 'input'))
      reply[#reply + 1] = {cjson.encode(job), input}
      byte_count = byte_count + #input
    elseif NOW - math.max(stranded_since, job.changed) > timeout_s * SECOND then
      fail_job(job, code, 'The job waited for ' .. timeout_s .. ' s. ' .. message)
    end
  end
  if byte_count > MAX_REPLY_BYTES or index + 1 == 2 * PAGE_SIZE then
    reply[1] = page[index + 1]
    break
  end
end
return reply
