-- Every change of a job's status, and the end of a lease.
-- uses: loaders quotas_and_audit celery_events job_statistics subqueues retention shared_values
--
--   scheduled ─► queued ─► running ─► success | error        waiting ─► queued | scheduled | error
--       ▲          ▲          │                              any open status ─► cancelled
--       └──────────┴──────────┘ retried, lost or requeued
--
-- A workflow occupies no slot. It is queued until a worker first advances it, and waiting while a descendant is.
-- loaders.lua lists the fields of a job. `...` always stands for further fields to store, as names and values.
-- Invariant: no function here is applied to a job that has a final status.

local MAX_INLINE_RESULT_BYTES = 16384
local MAX_TRIMMED_ENTRIES = 2000
local INBOX_TTL_S = '60'
local MAX_BACKOFF_S = 600

-- job_hierarchy.lua defines these, so a script that changes a status must use that library. The two call each other.
local mark_workflow_due
local propagate_approval_state
local cancel_descendants
local finish_in_hierarchy

local transition_count = 0
local status_index_changes = {} -- Index name -> job id -> score, or false to remove the job.

local function flush_status_indexes()
  for name, changes in pairs(status_index_changes) do
    local additions, removals = {}, {}
    for id, score in pairs(changes) do
      if score then
        additions[#additions + 1] = score
        additions[#additions + 1] = id
      else
        removals[#removals + 1] = id
      end
    end
    call_in_chunks('ZREM', PREFIX .. 'jobs:' .. name, removals)
    call_in_chunks('ZADD', PREFIX .. 'jobs:' .. name, additions)
  end
  status_index_changes = {}
end

-- Adds the job `id` to the index jobs:NAME with `score`, or with false removes it, when the script returns.
local function update_status_index(name, id, score)
  local changes = status_index_changes[name]
  if not changes then
    changes = {}
    status_index_changes[name] = changes
    deferred_writes[flush_status_indexes] = true
  end
  changes[id] = score
end

-- Stores the `status` of `job`, and updates the status indexes and the job's timeout.
local function set_status(job, status, ...)
  transition_count = transition_count + 1 -- No two jobs share a score, so a score can serve as a cursor.
  local changed_at = format_integer(NOW + transition_count)
  local id, old_status, project = job.id, job.status, job.project
  if old_status then update_status_index(old_status, id, false) end
  update_status_index(status, id, changed_at)
  if project then
    if old_status then update_status_index(old_status .. '@' .. project, id, false) end
    update_status_index(status .. '@' .. project, id, changed_at)
  end
  job.status = status
  job.changed = changed_at
  call('HSET', PREFIX .. JOB_PREFIX .. id, 'status', status, 'changed', changed_at, ...)
  if not job.timeout_s then return end
  if status == 'running' or status == 'waiting' then
    call('ZADD', PREFIX .. 'timeouts', 'NX', format_integer(NOW + job.timeout_s * SECOND), id)
  else
    call('ZREM', PREFIX .. 'timeouts', id)
  end
end

local version_job_deltas = {} -- Digest -> the change in its number of open jobs that is not written yet.

local function flush_version_job_counts()
  for digest, delta in pairs(version_job_deltas) do
    if call('HINCRBY', PREFIX .. 'open', digest, format_integer(delta)) <= 0 then
      call('HDEL', PREFIX .. 'open', digest)
    end
  end
end

-- Adds `delta` to the open job counts of the token and the versions of `job`. An open job keeps its version in the
-- catalog, and a workflow also keeps the versions of its steps.
local function update_open_counts(job, delta)
  if job.bearer then update_token_job_count(job.bearer, delta) end
  version_job_deltas[job.digest] = (version_job_deltas[job.digest] or 0) + delta
  if job.pinned then
    for digest in string.gmatch(job.pinned, '%S+') do
      version_job_deltas[digest] = (version_job_deltas[digest] or 0) + delta
    end
  end
  deferred_writes[flush_version_job_counts] = true
end

-- Queues `job` at the back of its subqueue, or with `to_front` at the front.
local function enqueue_job(job, to_front, ...)
  if job.kind == 'workflow' then
    mark_workflow_due(job.id)
    set_status(job, 'queued', ...)
  else
    local subqueue = choose_subqueue(job)
    push_to_subqueue(job, subqueue, to_front)
    set_status(job, 'queued', 'lane', subqueue, ...)
  end
end

-- Queues `job` now, or schedules it if `due_at` is in the future.
local function enqueue_or_schedule(job, due_at, ...)
  if due_at <= NOW then return enqueue_job(job, false, ...) end
  call('ZADD', PREFIX .. 'due', format_integer(due_at), job.id)
  set_status(job, 'scheduled', 'due', format_integer(due_at), ...)
end

-- Starts the next attempt of the queued `job` on `worker`.
local function start_attempt(job, worker, ...)
  local previous_attempts = job.attempts or '0'
  job.attempts = format_integer(previous_attempts + 1)
  job.worker = worker
  job.started = format_integer(NOW)
  set_status(job, 'running', 'worker', worker, 'attempts', job.attempts, 'started', job.started, ...)
  if job.deadline then call('ZREM', PREFIX .. 'deadlines', job.id) end
  emit_celery_event('received', job, ',"retries":' .. previous_attempts)
  emit_celery_event('started', job)
end

local function request_approval(job, ...)
  job.asking = 1
  set_status(job, 'waiting', 'asking', '1', ...)
  append_trace_event(job, 'asked', '')
  propagate_approval_state(job)
end

-- The caller then changes the status of `job`, or has done so.
local function clear_approval_request(job)
  job.asking = nil
  call('HDEL', PREFIX .. JOB_PREFIX .. job.id, 'asking')
  propagate_approval_state(job)
end

-- Returns the time that is `delay_s` from now, plus a random jitter of up to half that.
local function compute_retry_time(delay_s)
  return NOW + delay_s * (1 + math.random() / 2) * SECOND
end

-- Schedules another attempt of `job` with exponential backoff. Returns false if it has used all its retries.
-- The `retries` of a step override those of its skill.
local function retry_later(job, code, outcome)
  local skill = load_skill(job.digest)
  if tonumber(job.failures or 0) >= tonumber(job.retries or skill.retries or 0) then return false end
  job.failures = (job.failures or 0) + 1
  if job.worker then trace_failed_attempt(job, code, outcome) end
  local max_backoff_s = math.max(skill.retry_delay_s, MAX_BACKOFF_S)
  local backoff_s = math.min(skill.retry_delay_s * 2 ^ (job.failures - 1), max_backoff_s)
  emit_celery_event('retried', job, ',"exception":"' .. code .. '"')
  enqueue_or_schedule(job, compute_retry_time(backoff_s), 'failures', job.failures)
  if job.kind == 'workflow' then
    cancel_descendants(job)
    if job.status == 'queued' then mark_workflow_due(job.id) end -- It has no delay, and the cancellation unmarked it.
  end
  return true
end

local final_index_ttls = {} -- The name of each index that has gained a finished job -> the retention of its status.

local function flush_final_index_expiry()
  flush_status_indexes() -- An index must exist before it can get an expiry.
  for name, ttl_s in pairs(final_index_ttls) do
    if not FINAL_STATUSES[name] then -- The sweep trims the main indexes, because it may have to delete their jobs.
      local key = PREFIX .. 'jobs:' .. name
      local expired_count = call('ZCOUNT', key, '-inf', format_integer(NOW - ttl_s * SECOND))
      if expired_count > 0 then call('ZREMRANGEBYRANK', key, 0, math.min(expired_count, MAX_TRIMMED_ENTRIES) - 1) end
    end
    extend_index_expiry(name, ttl_s)
  end
end

-- Lists the finished `job` under its skill, and makes its keys and its indexes expire after `retention_s`.
local function apply_retention(job, retention_s)
  local skill_index = job.status .. '/' .. string.lower(job.skill)
  update_status_index(skill_index, job.id, job.changed)
  final_index_ttls[skill_index] = retention_s
  final_index_ttls[job.status] = retention_s
  if job.project then final_index_ttls[job.status .. '@' .. job.project] = retention_s end
  deferred_writes[flush_final_index_expiry] = true

  if job.root then return end -- A descendant gets its expiry when its root job ends.
  local ttl_text = format_integer(retention_s)
  call('EXPIRE', PREFIX .. JOB_DATA_PREFIX .. job.id, ttl_text)
  call('EXPIRE', PREFIX .. JOB_PREFIX .. job.id, ttl_text)
  if job.noted then call('EXPIRE', PREFIX .. 'trace:' .. job.id, ttl_text) end
  if job.key then call('EXPIRE', PREFIX .. IDEMPOTENCY_KEY_PREFIX .. job.key, ttl_text) end
end

local pending_results = {} -- Inbox -> result messages, as storage/result_inbox.py parses them.

local function flush_results()
  for inbox, messages in pairs(pending_results) do
    local key = PREFIX .. INBOX_PREFIX .. inbox
    call_in_chunks('RPUSH', key, messages)
    call('EXPIRE', key, INBOX_TTL_S)
  end
end

-- Sends the result of `job` to each client that waits for it. A client fetches a large result itself.
local function push_result(job, outcome)
  local result_json = #outcome <= MAX_INLINE_RESULT_BYTES and encode_result(job, outcome) or ''
  for inbox, tag in string.gmatch(job.inboxes, '(%x+)#(%d+)') do
    append_to_group(pending_results, inbox, tag .. ' ' .. job.id .. ' ' .. result_json)
  end
  deferred_writes[flush_results] = true
end

-- Gives `job` the final `status` and stores `outcome`, a JSON object. `code` and `runtime_s` may be nil.
-- The caller may set `job.secrets` to the JSON list of the writeOnly values that `outcome` may hold.
local function finish_job(job, status, code, outcome, runtime_s)
  local id = job.id
  if job.status == 'queued' and job.lane then remove_from_subqueue(job) end
  if job.status == 'scheduled' then call('ZREM', PREFIX .. 'due', id) end
  if job.deadline then call('ZREM', PREFIX .. 'deadlines', id) end
  if job.spare then call('SREM', PREFIX .. FALLBACK_JOBS_PREFIX .. job.digest, id) end
  if code then set_status(job, status, 'code', code) else set_status(job, status) end
  update_open_counts(job, -1)

  record_outcome(job, status, code, tonumber(runtime_s or 0))
  count_usage(job.project, status, 1, job.bearer)
  if runtime_s and not job.kind then count_usage(job.project, 'run_us', math.floor(runtime_s * SECOND), job.bearer) end

  call('HSET', PREFIX .. JOB_DATA_PREFIX .. id, 'outcome', outcome)
  if job.secrets then call('HSET', PREFIX .. JOB_DATA_PREFIX .. id, 'secrets', job.secrets) end
  if job.input_bytes and status == 'success' then drop_large_input(job) end
  local retention_s = get_retention_s(status)
  apply_retention(job, retention_s)

  if job.asking then clear_approval_request(job) end
  if job.parent or job.kind or job.has_children then finish_in_hierarchy(job, outcome, retention_s) end
  if job.webhook then call('ZADD', PREFIX .. 'webhooks', format_integer(NOW), id) end
  if job.inboxes then push_result(job, outcome) end
  if status == 'success' then
    emit_celery_event('succeeded', job, ',"runtime":' .. (runtime_s or '0'))
  elseif status == 'error' then
    emit_celery_event('failed', job, ',"exception":"' .. code .. '","runtime":' .. (runtime_s or '0'))
  else
    emit_celery_event('revoked', job)
  end
end

-- Ends `job` with the error `code`. Its status becomes `cancelled` for CANCELLED, and otherwise `error`.
local function fail_job(job, code, message)
  finish_job(job, code == 'CANCELLED' and 'cancelled' or 'error', code, encode_failure(code, message))
end

local function has_missed_deadline(job)
  return job.deadline and tonumber(job.deadline) < NOW and tonumber(job.attempts or 0) == 0
end

local function expire_job(job)
  fail_job(job, 'EXPIRED', job.skill .. ' did not start by its deadline.')
end

-- Requeues or fails `job`, whose attempt started and has an unknown outcome. `reason` is a sentence for the message.
local function handle_lost_attempt(job, reason)
  job.lost = (job.lost or 0) + 1
  if load_skill(job.digest).at_most_once then
    fail_job(job, 'WORKER_LOST',
      reason .. ' ' .. job.skill .. ' must never run twice, so check whether it took effect.')
  elseif job.lost >= MAX_LOST_ATTEMPTS then
    fail_job(job, 'WORKER_LOST', reason .. ' That was the last of ' .. MAX_LOST_ATTEMPTS .. ' attempts.')
  else
    trace_failed_attempt(job, 'WORKER_LOST', encode_failure('WORKER_LOST', reason))
    emit_celery_event('retried', job, ',"exception":"WORKER_LOST"')
    enqueue_job(job, true, 'lost', job.lost)
  end
end

-- Returns whether `job`, which may be nil, is running under the lease `token`.
local function lease_owns_job(token, job)
  return job and job.status == 'running' and job.token == token
end

-- Returns the fields of the lease `token`, or an empty table:
--   jobs              the ids of the claimed jobs, separated by spaces
--   limited, domain   the name and domain of the skill whose concurrency limit the lease counts against
--   last_try          the worker, if the job is on its last attempt
local function load_lease(token)
  return read_hash('lease:' .. token) or {}
end

-- Deletes `lease`, under which nothing runs any more, and frees the limits that it occupied.
local function end_lease(token, lease)
  if lease.limited then
    call('SREM', PREFIX .. 'running:' .. lease.limited, token)
    wake_consumers(lease.domain)
  end
  if lease.last_try then call('DEL', PREFIX .. 'last_try:' .. lease.last_try) end
  call('ZREM', PREFIX .. 'leases', token)
  call('DEL', PREFIX .. 'lease:' .. token)
end

-- Revokes the lease `token`. Each job that still runs under it is lost. `committed_ids` is a set of ids to skip.
local function release_lease(token, committed_ids)
  local lease = load_lease(token)
  for id in string.gmatch(lease.jobs or '', '%S+') do
    local job = not committed_ids[id] and load_job(id)
    if lease_owns_job(token, job) then
      handle_lost_attempt(job, 'The worker ' .. job.worker .. ' stopped answering.')
    end
  end
  end_lease(token, lease)
end

-- Makes the lease `token` expire `lease_s` from now.
local function extend_lease(token, lease_s)
  call('ZADD', PREFIX .. 'leases', format_integer(NOW + lease_s * SECOND), token)
end
