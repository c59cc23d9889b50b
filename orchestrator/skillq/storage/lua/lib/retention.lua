-- Expires and deletes finished jobs.
-- uses: loaders blob_references
--
-- A finished job's keys expire after the retention of its status. A step or a call has no expiry while its request
-- is open, and is then kept at least as long as the request's root job. A resumed workflow keeps the earlier runs.
-- In every function, an `expires_at` of nil removes the expiry, and one in the past deletes the keys.
-- Invariant: one script handles a bounded number of jobs. The key `expiring` lists the requests that have more.

local EXPIRY_BATCH_SIZE = 1000
local MAX_RESUMED_RUNS = 10
-- As the expiry of a job tree, this deletes the descendants regardless of their retention. At-most-once jobs stay,
-- because they show which effects took place.
local DELETE_DESCENDANTS = 0

local expiry_count = 0 -- The number of jobs that this script has handled.

local function is_expiry_batch_full()
  return expiry_count >= EXPIRY_BATCH_SIZE
end

-- `key` is without PREFIX.
local function set_expiry(key, expires_at)
  if not expires_at then
    call('PERSIST', PREFIX .. key)
  elseif expires_at <= NOW then
    call('UNLINK', PREFIX .. key)
  else
    call('PEXPIREAT', PREFIX .. key, format_integer(expires_at / 1000))
  end
end

-- Keeps the index jobs:NAME for at least `ttl_s`. It never shortens the expiry, because an index must outlive the jobs
-- that finished under a longer retention.
local function extend_index_expiry(name, ttl_s)
  local key = PREFIX .. 'jobs:' .. name
  local ttl_text = format_integer(ttl_s)
  if call('EXPIRE', key, ttl_text, 'GT') == 0 then call('EXPIRE', key, ttl_text, 'NX') end
end

-- Makes each finished job of `ids` expire after its own retention, and not before `root_expires_at`.
-- Returns the latest of those times and `latest_expiry`. All are nil if `root_expires_at` is.
local function expire_descendants(ids, root_expires_at, latest_expiry)
  for _, id in ipairs(ids) do
    local status, changed_at, has_trace, is_at_most_once =
      unpack(call('HMGET', PREFIX .. JOB_PREFIX .. id, 'status', 'changed', 'noted', 'at_most_once'))
    if FINAL_STATUSES[status] then
      local expires_at = root_expires_at and math.max(root_expires_at, changed_at + get_retention_s(status) * SECOND)
      if root_expires_at == DELETE_DESCENDANTS and not is_at_most_once then expires_at = NOW end
      set_expiry(JOB_PREFIX .. id, expires_at)
      set_expiry(JOB_DATA_PREFIX .. id, expires_at)
      if has_trace then set_expiry('trace:' .. id, expires_at) end
      latest_expiry = expires_at and math.max(latest_expiry, expires_at)
    end
  end
  expiry_count = expiry_count + #ids
  return latest_expiry
end

-- Applies `expires_at`, the expiry of the job `root_id`, to its traced descendants and its shared values.
-- If it has untraced descendants, leaves those and the shared values to `continue_expiring`.
local function expire_job_tree(root_id, expires_at)
  local traced_ids = call('LRANGE', PREFIX .. TRACED_DESCENDANTS_PREFIX .. root_id, '0', '-1')
  local latest_expiry = expire_descendants(traced_ids, expires_at, expires_at)
  set_expiry(TRACED_DESCENDANTS_PREFIX .. root_id, expires_at)
  if call('EXISTS', PREFIX .. 'untraced:' .. root_id) == 0 then
    set_expiry('values:' .. root_id, latest_expiry)
    return
  end
  set_expiry('untraced:' .. root_id, nil)
  set_expiry('values:' .. root_id, nil)
  local progress = '0' -- "NEXT_INDEX" or "NEXT_INDEX EXPIRES_AT LATEST_EXPIRY"
  if expires_at then progress = '0 ' .. format_integer(expires_at) .. ' ' .. format_integer(latest_expiry) end
  call('HSET', PREFIX .. 'expiring', root_id, progress)
end

-- Handles one batch of the descendants that `expire_job_tree` left. Returns false if there were none.
local function continue_expiring()
  local root_id = call('HRANDFIELD', PREFIX .. 'expiring')
  if not root_id then return false end
  local progress = split_words(call('HGET', PREFIX .. 'expiring', root_id))
  local start_index = tonumber(progress[1])
  local expires_at = tonumber(progress[2])
  local ids = call('LRANGE', PREFIX .. 'untraced:' .. root_id, start_index, start_index + EXPIRY_BATCH_SIZE - 1)
  local latest_expiry = expire_descendants(ids, expires_at, tonumber(progress[3]))
  if #ids == EXPIRY_BATCH_SIZE then
    progress[1] = start_index + #ids
    progress[3] = latest_expiry and format_integer(latest_expiry)
    call('HSET', PREFIX .. 'expiring', root_id, table.concat(progress, ' '))
  else
    call('HDEL', PREFIX .. 'expiring', root_id)
    set_expiry('untraced:' .. root_id, expires_at)
    set_expiry('values:' .. root_id, latest_expiry)
  end
  return true
end

-- Sets the expiry of all keys of `job`, of its idempotency key and, for a root job, of its descendants.
local function expire_job_keys(job, expires_at)
  for _, key_prefix in ipairs({JOB_PREFIX, JOB_DATA_PREFIX, 'trace:', RUN_RESULTS_PREFIX, RUN_FILES_PREFIX}) do
    set_expiry(key_prefix .. job.id, expires_at)
  end
  local key_owner_id = job.key and split_words(call('GET', PREFIX .. IDEMPOTENCY_KEY_PREFIX .. job.key))[1]
  if key_owner_id == job.id then set_expiry(IDEMPOTENCY_KEY_PREFIX .. job.key, expires_at) end
  if job.has_children and not job.parent then expire_job_tree(job.id, expires_at) end
  expiry_count = expiry_count + 1
end

-- Keeps the runs that the workflow `job` resumed until `expires_at`, because they own the steps that it did not repeat.
local function expire_resumed_runs(job, expires_at)
  for _ = 1, MAX_RESUMED_RUNS do
    job = job.kind == 'workflow' and job.retry_of and load_job(job.retry_of)
    if not job then return end
    expire_job_keys(job, expires_at and math.max(expires_at, job.changed + get_retention_s(job.status) * SECOND))
  end
end

-- Returns the NAME of each index jobs:NAME that lists the finished `job`.
local function get_index_names(job)
  local names = {job.status, job.status .. '/' .. string.lower(job.skill)}
  if job.project then names[3] = job.status .. '@' .. job.project end
  return names
end

local function remove_from_indexes(job)
  for _, name in ipairs(get_index_names(job)) do call('ZREM', PREFIX .. 'jobs:' .. name, job.id) end
end

-- Returns whether a job that needs `job` still exists: its request's root, or the run that resumed it.
local function has_dependent_job(job)
  local id = job.root or (job.kind == 'workflow' and job.retried_as)
  return id and call('EXISTS', PREFIX .. JOB_PREFIX .. id) == 1
end

-- Deletes the finished `job` with its descendants and its agent trace, and makes its blobs due for a reference check.
local function delete_job(job)
  remove_from_indexes(job)
  if call('EXISTS', PREFIX .. 'blobs') == 1 then
    for _, key in ipairs({JOB_DATA_PREFIX .. job.id, RUN_FILES_PREFIX .. job.id}) do
      for _, url in ipairs(list_blob_urls(key)) do call('ZADD', PREFIX .. 'blobs', 'XX', format_integer(NOW), url) end
    end
  end
  -- The caller chose `trace`, so it may be the id of another project's trace.
  local agent_trace_key = job.trace and PREFIX .. AGENT_TRACE_PREFIX .. job.trace
  if agent_trace_key and call('HGET', agent_trace_key, 'project') == (job.project or OPERATOR_PROJECT) then
    call('UNLINK', agent_trace_key)
  end
  expire_job_keys(job, NOW)
  expire_resumed_runs(job, NOW)
end

-- Removes a batch of the index entries that are older than the retention of `status`, and deletes their jobs, which
-- still exist only if the retention was lowered. Returns whether there may be more.
local function trim_status_index(status)
  local cutoff = format_integer(NOW - get_retention_s(status) * SECOND)
  local ids = range_by_max_score('jobs:' .. status, cutoff, EXPIRY_BATCH_SIZE)
  local expired_ids = {}
  for _, id in ipairs(ids) do
    if is_expiry_batch_full() then break end
    local job = load_job(id)
    if not job then
      expired_ids[#expired_ids + 1] = id
    elseif has_dependent_job(job) then
      remove_from_indexes(job)
    else
      delete_job(job)
    end
  end
  call_in_chunks('ZREM', PREFIX .. 'jobs:' .. status, expired_ids)
  return #ids == EXPIRY_BATCH_SIZE or is_expiry_batch_full()
end

-- Applies a raised retention to a batch of the jobs that entered `status` after the time `cursor`, and stores the
-- cursor for the next batch.
local function extend_retention(status, cursor)
  local retention_s = get_retention_s(status)
  local page = call('ZRANGE', PREFIX .. 'jobs:' .. status, '(' .. cursor, '+inf', 'BYSCORE',
    'LIMIT', 0, EXPIRY_BATCH_SIZE, 'WITHSCORES')
  local has_more = #page == 2 * EXPIRY_BATCH_SIZE
  for index = 1, #page, 2 do
    if is_expiry_batch_full() then
      has_more = true
      break
    end
    local id = page[index]
    cursor = page[index + 1]
    local expires_at = cursor + retention_s * SECOND
    local current_expiry_ms = call('PEXPIRETIME', PREFIX .. JOB_PREFIX .. id)
    if current_expiry_ms > 0 and current_expiry_ms < math.floor(expires_at / 1000) then
      local job = load_job(id)
      expire_job_keys(job, expires_at)
      for _, name in ipairs(get_index_names(job)) do extend_index_expiry(name, retention_s) end
    end
  end
  if has_more then
    call('HSET', PREFIX .. SWEEP_STATE_KEY, 'extend:' .. status, cursor)
  else
    call('HDEL', PREFIX .. SWEEP_STATE_KEY, 'extend:' .. status)
  end
end
