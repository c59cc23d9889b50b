-- The sweep: revokes expired leases, enforces deadlines, timeouts and retention, and queues delayed jobs.
-- Any number of workers may run it.
-- uses: memory_recovery catalog_versions
--
-- ARGV: the lease duration in seconds, '1' on a worker's first sweep.
-- Returns {1 if more is due, the catalog revision, the time, the keys with pending maintenance, the policy version,
--          then {the time of the firing, the schedule as JSON} for each due schedule}.
-- Invariant: after an outage, no lease is revoked until its worker has had one lease duration to reconnect.

local MAX_DUE_ENTRIES = 500
local MAX_RETIRED_VERSIONS = 50
local MAX_FIRINGS = 100

local lease_duration = ARGV[1] * SECOND
local is_first_sweep = ARGV[2] == '1'
local has_more = false

-- Returns a batch of the members of the sorted set `key` whose time has come.
local function list_due_members(key)
  local members = range_by_max_score(key, format_integer(NOW), MAX_DUE_ENTRIES)
  if #members == MAX_DUE_ENTRIES then has_more = true end
  return members
end

local function handle_timeout(job)
  if job.asking then
    fail_job(job, 'EXPIRED', 'Nobody decided within ' .. job.timeout_s .. ' s.')
  elseif not FINAL_STATUSES[job.status] then
    local message = job.skill .. ' ran for more than ' .. job.timeout_s .. ' s.'
    if not retry_later(job, 'TIMEOUT', encode_failure('TIMEOUT', message)) then fail_job(job, 'TIMEOUT', message) end
  end
end

local function delete_retired_versions()
  local cutoff = format_integer(NOW - get_retention_s('error') * SECOND)
  for _, digest in ipairs(range_by_max_score('retired', cutoff, MAX_RETIRED_VERSIONS)) do
    if is_version_needed(digest) then retire_version(digest) else delete_version(digest) end
  end
end

-- Returns the keys that hold work for the workers' maintenance threads, separated by spaces.
local function list_pending_maintenance()
  local keys = {}
  for _, key in ipairs({'webhooks', 'blobs'}) do
    if range_by_max_score(key, format_integer(NOW), 1)[1] then keys[#keys + 1] = key end
  end
  for _, key in ipairs({CANARIES_KEY, 'profiling', 'tuning'}) do
    if call('EXISTS', PREFIX .. key) == 1 then keys[#keys + 1] = key end
  end
  return table.concat(keys, ' ')
end

-- `swept` is the time of the last recorded sweep, `grace` the end of the grace period, and `run_id` that of Redis.
local sweep_state = read_hash(SWEEP_STATE_KEY) or {}
local time_since_sweep = NOW - (sweep_state.swept or 0)
if time_since_sweep > lease_duration / 2 then
  -- If a new worker finds the same Redis run as before, there was no outage: the other workers had stopped.
  local run_id = get_redis_run_id()
  if not is_first_sweep or run_id ~= sweep_state.run_id then
    sweep_state.grace = format_integer(NOW + lease_duration)
  end
  call('HSET', PREFIX .. SWEEP_STATE_KEY, 'run_id', run_id, 'grace', sweep_state.grace or 0)
end

if NOW >= tonumber(sweep_state.grace or 0) then
  for _, token in ipairs(list_due_members('leases')) do release_lease(token, {}) end
end
for _, id in ipairs(list_due_members('deadlines')) do
  local job = load_job(id)
  if job then expire_job(job) else call('ZREM', PREFIX .. 'deadlines', id) end
end
for _, id in ipairs(list_due_members('timeouts')) do
  local job = load_job(id)
  call('ZREM', PREFIX .. 'timeouts', id)
  if job then handle_timeout(job) end
end
for _, id in ipairs(list_due_members('due')) do
  local job = load_job(id)
  call('ZREM', PREFIX .. 'due', id)
  if job then enqueue_job(job, false) end
end

-- This part runs at most eight times in a lease duration for the whole cluster, and after the clock has gone back.
if time_since_sweep > lease_duration / 8 or time_since_sweep < 0 then
  call('HSET', PREFIX .. SWEEP_STATE_KEY, 'swept', format_integer(NOW))
  delete_retired_versions()
  recover_memory_from_runs()
end

for status in pairs(FINAL_STATUSES) do
  local cursor = sweep_state['extend:' .. status] -- set_policy.lua sets it when the retention is raised.
  if cursor then extend_retention(status, cursor) end
  if trim_status_index(status) or cursor then has_more = true end
end
if continue_expiring() then has_more = true end

local reply = {
  has_more and 1 or 0,
  call('GET', PREFIX .. 'revision') or '',
  format_integer(NOW),
  list_pending_maintenance(),
  get_policy_settings().policy_version,
}
for _, key in ipairs(range_by_max_score('schedules:next', format_integer(NOW), MAX_FIRINGS)) do
  reply[#reply + 1] = {call('ZSCORE', PREFIX .. 'schedules:next', key), call('HGET', PREFIX .. 'schedules', key)}
end
return reply
