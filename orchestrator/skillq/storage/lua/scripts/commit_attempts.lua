-- Stores the results of attempts that ran under one lease.
-- uses: job_hierarchy
--
-- ARGV: the lease token, '1' to end the lease, the duration in seconds of a workflow claim or '0' for none, then for
--       each job the fields of `AttemptResult` in jobs/leases.py, which explains the kinds: id, kind, error code,
--       outcome, runtime in seconds, input features, secrets, the number of files, then each file's name and content.
-- Returns {the number of rejected results, the reply of `claim_due_workflow` or nil, 1 if any job is queued,
--          1 if a client was waiting for one of the results}.
-- Invariant: only the lease that owns a running job can end it, so a job has one outcome.

local MAX_DEFERRALS = 5 -- Their delays double, starting at 1 s.
local RUNTIME_SMOOTHING = 0.2

local token, ends_lease, workflow_lease_s = ARGV[1], ARGV[2] == '1', tonumber(ARGV[3])
local committed_ids = {}
local mean_runtimes = {} -- By digest, to be stored once for the whole batch.
local requeued_jobs = {}

-- Returns the result whose first field is at `index` of ARGV, and the index of the next one.
local function parse_result(index)
  local id, kind, code, outcome, runtime_s, input_features, secrets, file_count = unpack(ARGV, index, index + 7)
  local next_index = index + 8 + 2 * file_count
  return {
    id = id,
    kind = kind,
    code = code,
    outcome = outcome,
    runtime_s = runtime_s,
    input_features = input_features ~= '' and input_features,
    secrets = secrets ~= '' and secrets,
    first_file_index = index + 8,
  }, next_index
end

local function update_mean_runtime(digest, runtime_s)
  local skill = load_skill(digest)
  skill.mean_runtime_s = (1 - RUNTIME_SMOOTHING) * (skill.mean_runtime_s or runtime_s) + RUNTIME_SMOOTHING * runtime_s
  mean_runtimes[digest] = skill.mean_runtime_s
end

-- Takes back the attempt of `job`. Its start deadline applies again unless the attempt `has_started`.
local function decrement_attempts(job, has_started)
  emit_celery_event('retried', job)
  local attempt_count = call('HINCRBY', PREFIX .. JOB_PREFIX .. job.id, 'attempts', '-1')
  if has_started then
    call('HDEL', PREFIX .. JOB_PREFIX .. job.id, 'deadline')
  elseif job.deadline and attempt_count == 0 then
    call('ZADD', PREFIX .. 'deadlines', job.deadline, job.id)
  end
end

-- Handles a `result` that need not end `job`. Returns false if the result is final.
local function handle_unfinished_attempt(job, result)
  local kind = result.kind
  local deferral_count = tonumber(job.deferrals or 0)
  if kind == 'crashed' or (kind == 'interrupted' and load_skill(job.digest).at_most_once) then
    handle_lost_attempt(job, result.outcome)
  elseif kind == 'interrupted' or kind == 'unstarted' then
    local has_started = kind == 'interrupted'
    if has_started then trace_failed_attempt(job, 'INTERRUPTED', encode_failure('INTERRUPTED', result.outcome)) end
    decrement_attempts(job, has_started)
    requeued_jobs[#requeued_jobs + 1] = job
  elseif kind == 'unconfirmed' then
    decrement_attempts(job, false)
    request_approval(job)
  elseif kind == 'deferred' and deferral_count < MAX_DEFERRALS then
    trace_failed_attempt(job, result.code, result.outcome)
    decrement_attempts(job, false)
    enqueue_or_schedule(job, compute_retry_time(2 ^ deferral_count), 'deferrals', deferral_count + 1)
  else
    return (kind == 'retryable' or kind == 'deferred') and retry_later(job, result.code, result.outcome)
  end
  return true
end

-- `end_index` is the ARGV index after the last file of `result`.
local function commit_result(job, result, end_index)
  local runtime_s = tonumber(result.runtime_s)
  if runtime_s > 0 then update_mean_runtime(job.digest, runtime_s) end
  local is_success = result.kind == 'success'
  if not is_success and handle_unfinished_attempt(job, result) then return end
  for index = result.first_file_index, end_index - 1, 2 do
    if job.slot then -- A step's files belong to its root workflow, and are named by their SHA-256.
      store_file(RUN_FILES_PREFIX .. job.home, ARGV[index], ARGV[index + 1])
    else
      store_file(JOB_DATA_PREFIX .. job.id, 'out:' .. ARGV[index], ARGV[index + 1])
    end
  end
  job.input_features = result.input_features
  job.secrets = result.secrets
  if is_success then
    finish_job(job, 'success', nil, result.outcome, result.runtime_s)
  else
    finish_job(job, 'error', result.code, result.outcome, result.runtime_s)
  end
end

local rejected_count = 0
local result_index = 4
while ARGV[result_index] do
  local result, next_index = parse_result(result_index)
  local job = load_job(result.id)
  committed_ids[result.id] = true
  if lease_owns_job(token, job) then commit_result(job, result, next_index) else rejected_count = rejected_count + 1 end
  result_index = next_index
end

-- Each goes to the front, so the reverse order restores the order that they had.
for position = #requeued_jobs, 1, -1 do enqueue_job(requeued_jobs[position], true) end
for digest, mean_runtime_s in pairs(mean_runtimes) do
  call('HSET', PREFIX .. MEAN_RUNTIME_KEY, digest, mean_runtime_s)
end
if ends_lease then release_lease(token, committed_ids) end

local workflow_reply = workflow_lease_s > 0 and claim_workflow_made_due(workflow_lease_s)
local queued_flag = next(pending_wakeups) and 1 or call('EXISTS', PREFIX .. SUBQUEUES_KEY)
return {rejected_count, workflow_reply, queued_flag, next(pending_results) and 1 or 0}
