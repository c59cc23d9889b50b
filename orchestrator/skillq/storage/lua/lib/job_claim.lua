-- Claims the next job, or a batch of very short ones, under a new lease.
-- uses: job_hierarchy
--
-- `request` is `ClaimRequest` in jobs/leases.py. `claim` is the result so far:
--   reply        the script's reply: a position for `wait_s`, then the fields of `Attempt` for each job
--   job_ids      the ids of those jobs
--   input_bytes  the total size of their inputs
--   wait_s       without jobs, the seconds until another claim may succeed; with jobs, 0 if more are queued
--   skip_count   how many jobs were moved to another subqueue, or dequeued because they had expired
-- Invariant: a job runs under one lease token at a time, and repeating a request returns the same jobs.

local MAX_BATCHED_RUNTIME_S = 0.002
local MAX_BATCH_DURATION_S = 0.01
local MAX_BATCH_WEIGHT = 128
local MAX_BATCH_BYTES = 1048576
local MAX_SKIPPED_JOBS = 500
local CANARY_JOB_WEIGHT = 16 -- A batch holds few of a canary's jobs, so that a faulty canary is detected after few.

-- Returns whether `job` may run in one process with other jobs of its async function. An at-most-once job, a last
-- attempt, and a job that has files or makes calls each occupy a slot.
local function can_share_process(request, job)
  if not string.find(request.async_functions, job.digest, 1, true) then return false end
  local skill = load_skill(job.digest)
  return not (job.files or skill.at_most_once or skill.calls or is_last_attempt(job))
end

-- Returns whether other jobs may be claimed together with the queued `job`.
local function can_batch(job, skill, shares_process)
  if skill.concurrency or skill.rate then return false end
  if shares_process then return true end
  return skill.kind == 'function' and (skill.mean_runtime_s or 1) < MAX_BATCHED_RUNTIME_S and
    not (job.files or job.attempts or job.timeout_s or skill.at_most_once or skill.calls)
end

-- Returns whether the requesting worker can run the version `digest` now.
local function can_run_version(request, digest)
  if request.async_capacity == 0 and string.find(request.async_functions, digest, 1, true) then return false end
  local skill = load_skill(digest)
  if skill.kind == 'function' then return string.find(request.functions, digest, 1, true) ~= nil end
  return request.has_sandbox or not needs_sandbox(skill)
end

local function append_claimed_job(claim, job, shares_process)
  local input, context, secrets =
    unpack(call('HMGET', PREFIX .. JOB_DATA_PREFIX .. job.id, 'input', 'context', 'secrets'))
  input = expand_shared_values(job, input) or '{}'
  local reply = claim.reply
  local offset = #reply
  reply[offset + 1] = job.id
  reply[offset + 2] = job.digest
  reply[offset + 3] = tonumber(job.attempts)
  reply[offset + 4] = input
  reply[offset + 5] = expand_shared_values(job, context) or 'null'
  reply[offset + 6] = tonumber(job.files or 0)
  reply[offset + 7] = job.decided_by and 1 or 0
  reply[offset + 8] = job.slot and (job.inherited or '[]') or ''
  reply[offset + 9] = job.project or OPERATOR_PROJECT
  reply[offset + 10] = job.traceparent or ''
  reply[offset + 11] = shares_process and 1 or 0
  reply[offset + 12] = secrets or ''
  reply[offset + 13] = get_policy_settings().policy_version
  claim.job_ids[#claim.job_ids + 1] = job.id
  claim.input_bytes = claim.input_bytes + #input
end

-- Answers a `request` whose first reply was lost with those of its jobs that are still running.
local function repeat_claim(request, claim, lease)
  for _, id in ipairs(split_words(lease.jobs)) do
    local job = load_job(id)
    if lease_owns_job(request.token, job) then append_claimed_job(claim, job, can_share_process(request, job)) end
  end
  if claim.job_ids[1] then extend_lease(request.token, request.lease_s) else end_lease(request.token, lease) end
  claim.reply[1] = '0'
  return claim.reply
end

-- Returns the subqueues that `request` may claim from, parsed from the names that subqueues.lua describes. They are
-- ordered by priority, then by call depth, then by the preferred speed, then least recently claimed from first.
local function list_eligible_subqueues(request)
  local domains = split_to_set(request.domains)
  local subqueues = {}
  for recency, name in ipairs(call('ZRANGE', PREFIX .. SUBQUEUES_KEY, '0', '-1')) do
    local domain, level, digest, last_attempt_marker, call_depth =
      string.match(name, '^(%S+) (%d+) ?(%x*)(!?)%^?(%d*)$')
    local is_slow = level % 2 == 1
    call_depth = tonumber(call_depth)
    local is_deep_enough = (call_depth or 0) >= request.min_call_depth
    if domains[domain] and is_deep_enough and not (request.short_jobs_only and is_slow) then
      local priority = math.floor(level / 2)
      local speed_rank = is_slow == request.prefer_slow and 0 or 1
      subqueues[#subqueues + 1] = {
        name = name,
        domain = domain,
        digest = digest ~= '' and digest,
        is_slow = is_slow,
        is_last_attempt = last_attempt_marker == '!',
        call_depth = call_depth,
        rank = priority * 2e8 - (call_depth or 0) * 1e7 + speed_rank * 1e6 + recency,
      }
    end
  end
  if subqueues[2] then table.sort(subqueues, function(left, right) return left.rank < right.rank end) end
  return subqueues
end

-- Returns whether the constraint of `subqueue` lets a job start now. A rate limit lowers `claim.wait_s`.
local function is_constraint_met(request, claim, subqueue)
  if not subqueue.digest then return true end
  if not can_run_version(request, subqueue.digest) then return false end
  -- A worker runs one last attempt at a time, so that a job that kills workers cannot make another job fail with it.
  if subqueue.is_last_attempt and call('EXISTS', PREFIX .. 'last_try:' .. request.worker) == 1 then return false end
  local skill = load_skill(subqueue.digest)
  if skill.concurrency and call('SCARD', PREFIX .. 'running:' .. skill.name) >= skill.concurrency then return false end
  local oldest_start = skill.rate and call('LINDEX', PREFIX .. 'starts:' .. skill.name, skill.rate - 1)
  local rate_wait_s = oldest_start and skill.rate_s - (NOW - oldest_start) / SECOND or 0
  if rate_wait_s > 0 then claim.wait_s = math.min(claim.wait_s, rate_wait_s) end
  return rate_wait_s <= 0
end

-- Starts `job` under the lease of `request`, and counts it against the limits of `skill`.
local function start_leased_job(request, job, skill, subqueue)
  local token = request.token
  observe_duration(job.domain, 'wait', math.max(NOW - (job.changed or NOW), 0) / SECOND)
  start_attempt(job, request.worker, 'token', token)
  if skill.concurrency then
    call('SADD', PREFIX .. 'running:' .. skill.name, token)
    call('HSET', PREFIX .. 'lease:' .. token, 'limited', skill.name, 'domain', job.domain)
  end
  if skill.rate then
    local starts_key = PREFIX .. 'starts:' .. skill.name
    call('LPUSH', starts_key, format_integer(NOW))
    call('LTRIM', starts_key, 0, skill.rate - 1)
    call('PEXPIRE', starts_key, math.ceil(skill.rate_s * 1000) + 1)
  end
  if subqueue.is_last_attempt then
    call('SET', PREFIX .. 'last_try:' .. request.worker, token)
    call('HSET', PREFIX .. 'lease:' .. token, 'last_try', request.worker)
  end
end

-- Returns the subqueue to which `job` must move, because its skill has proved slow, has gained a limit, or cannot run
-- on this worker. Returns nil if it stays in `subqueue`.
local function find_target_subqueue(request, job, subqueue)
  if subqueue.digest then return nil end
  local target, is_version_constrained = choose_subqueue(job, not can_run_version(request, job.digest))
  if is_version_constrained or (target ~= subqueue.name and not subqueue.is_slow) then return target end
  return nil
end

-- Adds to `claim` the first job of `subqueue`, and the following jobs that can join it in a batch.
local function claim_from_subqueue(request, claim, subqueue)
  local list_key = get_subqueue_key(subqueue.name)
  local batch_duration_s, batch_weight = 0, 0
  local batch_async_digest -- The digest whose process the batch shares, or false for a sequential batch.
  while claim.skip_count < MAX_SKIPPED_JOBS do
    local job = peek_subqueue(subqueue.name, list_key)
    if job == false then claim.wait_s = 0 end
    if not job then return end
    local skill = load_skill(job.digest)
    local shares_process = can_share_process(request, job)
    local async_digest = shares_process and job.digest
    local is_batchable = can_batch(job, skill, shares_process)
    if claim.job_ids[1] and not (is_batchable and async_digest == batch_async_digest) then return end
    local target_subqueue = find_target_subqueue(request, job, subqueue)
    if request.short_jobs_only and not target_subqueue and not is_short_running(skill) then return end

    call('RPOP', list_key)
    remove_from_subqueue(job)
    local is_expired = has_missed_deadline(job) -- The next sweep ends it.
    if is_expired or target_subqueue then
      if not is_expired then
        push_to_subqueue(job, target_subqueue)
        call('HSET', PREFIX .. JOB_PREFIX .. job.id, 'lane', target_subqueue)
      end
      claim.skip_count = claim.skip_count + 1
      claim.wait_s = 0
    else
      start_leased_job(request, job, skill, subqueue)
      append_claimed_job(claim, job, shares_process)
      batch_async_digest = async_digest
      batch_weight = batch_weight + (job.spare and CANARY_JOB_WEIGHT or 1)
      if not shares_process then batch_duration_s = batch_duration_s + (skill.mean_runtime_s or 0) end
      local is_full = batch_duration_s >= MAX_BATCH_DURATION_S or batch_weight >= MAX_BATCH_WEIGHT or
        claim.input_bytes >= MAX_BATCH_BYTES or (shares_process and #claim.job_ids >= request.async_capacity)
      if is_full or not is_batchable then return end
    end
  end
end

-- Returns {wait_s as text, then the fields of `Attempt` for each claimed job}. wait_s is -1 if Redis is too full.
local function claim_jobs(request)
  local claim = {reply = {''}, job_ids = {}, input_bytes = 0, wait_s = 1, skip_count = 0}
  local lease = load_lease(request.token)
  if lease.jobs then return repeat_claim(request, claim, lease) end

  local subqueues = list_eligible_subqueues(request)
  if not subqueues[1] then return {'1'} end
  if get_submit_capacity() < 0 then return {'-1'} end

  for _, subqueue in ipairs(subqueues) do
    if is_constraint_met(request, claim, subqueue) then claim_from_subqueue(request, claim, subqueue) end
    if claim.job_ids[1] then
      call('HSET', PREFIX .. 'lease:' .. request.token, 'jobs', table.concat(claim.job_ids, ' '))
      extend_lease(request.token, request.lease_s)
      local has_more_jobs = has_queued_jobs(subqueue.name)
      if has_more_jobs then call('ZADD', PREFIX .. SUBQUEUES_KEY, 'XX', format_integer(NOW), subqueue.name) end
      -- This slot may have consumed the wake-up signal. New ones keep slots from sleeping while jobs are queued.
      for _, other in ipairs(subqueues) do
        if other ~= subqueue or has_more_jobs then
          wake_consumers(other.domain, other.call_depth)
          claim.wait_s = 0
        end
      end
      break
    end
    if claim.wait_s == 0 then break end -- Subqueues have changed. The worker claims again, so that priorities hold.
  end
  claim.reply[1] = tostring(claim.wait_s)
  return claim.reply
end
