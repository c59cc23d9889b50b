-- Creates the jobs of one submission: all of them or none, unless a token's limit allows only the first ones.
-- uses: job_creation call_records
--
-- ARGV: `_SubmitPayload` of gateway/gateway.py as JSON, the content of each of its files, then an id and an input for
--       each job.
-- Returns one of
--   {'created'}
--   {'duplicate', id}    an existing job stands for this request
--   {'stale'}            the catalog has changed since the inputs were validated
--   {'fired'}            this firing of a schedule has been handled or postponed
--   {'limited', '', the number of accepted jobs, the seconds until a retry, a message}
-- Invariant: repeating a call creates no further job. Every check precedes the first write of a job.

local JOB_OVERHEAD_BYTES = 1200
local CAPACITY_TTL_MS = '100'

local payload = cjson.decode(ARGV[1])
local command = payload.command
local file_names = payload.file_names or {}
local first_job_index = 2 + #file_names
local firing = command.firing
local parent_call = command.parent_call
local parent = parent_call and load_job(parent_call.job_id)
local skill = load_skill(payload.route.digest)

-- Returns the ARGV index of each job that does not exist yet.
local function find_new_jobs()
  local indexes = {}
  for index = first_job_index, #ARGV, 2 do
    local skill_name, project = unpack(call('HMGET', PREFIX .. JOB_PREFIX .. ARGV[index], 'skill', 'project'))
    if not skill_name then
      indexes[#indexes + 1] = index
    elseif (project or nil) ~= command.project or skill_name ~= skill.name then
      -- Callers choose ids, so the job of another project or skill must not be taken for a repeated request.
      raise_error('CONFLICT', 'The id ' .. ARGV[index] .. ' is taken.')
    end
  end
  return indexes
end

-- Returns the id of the job that has the same idempotency key or content key, or that retries the same job.
local function find_duplicate_job()
  if command.idempotency_key then
    local stored = call('GET', PREFIX .. IDEMPOTENCY_KEY_PREFIX .. command.idempotency_key)
    local id, submitted_fingerprint, accepted_fingerprint = unpack(split_words(stored))
    if id then
      local fingerprints = payload.fingerprints
      if submitted_fingerprint == fingerprints[1] or accepted_fingerprint == fingerprints[2] then return id end
      raise_error('CONFLICT', 'This idempotency key belongs to job ' .. id .. ', which is a different request.')
    end
  end
  local content_job_id = command.content_key and
    call('GETEX', PREFIX .. CONTENT_KEY_PREFIX .. command.content_key, 'EX', CONTENT_KEY_TTL_S)
  return content_job_id or command.retry_of and call('HGET', PREFIX .. JOB_PREFIX .. command.retry_of, 'retried_as')
end

-- Removes from `job_indexes` the jobs that exceed the token's limits, and returns the reply. Returns nil if none does.
local function apply_token_limits(job_indexes)
  -- The rate delays a firing's job instead of rejecting it, unless the job of the previous firing is still delayed.
  local previous_id = firing and call('HGET', PREFIX .. 'schedules:last', firing.schedule_key)
  local previous_job = previous_id and load_job(previous_id)
  local is_backlogged = previous_job and previous_job.status == 'scheduled' and not previous_job.attempts
  local quota, retry_after_s, message = get_remaining_quota(command.token_id, firing and not is_backlogged)
  if quota >= #job_indexes then return nil end
  local accepted_count = (job_indexes[quota + 1] - first_job_index) / 2
  for position = #job_indexes, quota + 1, -1 do job_indexes[position] = nil end
  if quota == 0 and is_backlogged then
    local postponed_until = math.ceil(previous_job.due / SECOND + 1) * SECOND
    call('ZADD', PREFIX .. 'schedules:next', format_integer(postponed_until), firing.schedule_key)
    return {'fired'}
  end
  return {'limited', '', accepted_count, tostring(retry_after_s), message}
end

-- Raises OVERLOADED unless the submission fits into Redis. INFO is slow, so its answer is cached and counted down.
local function reserve_memory()
  local job_count = (#ARGV - first_job_index + 1) / 2
  local byte_count = job_count * (JOB_OVERHEAD_BYTES + #(command.context or ''))
  for index = 2, #ARGV do byte_count = byte_count + #ARGV[index] end
  if command.is_resume then
    for _, key_prefix in ipairs({RUN_RESULTS_PREFIX, RUN_FILES_PREFIX}) do
      byte_count = byte_count + (call('MEMORY', 'USAGE', PREFIX .. key_prefix .. command.retry_of, 'SAMPLES', 0) or 0)
    end
  end
  if tonumber(initial_submit_capacity or 0) >= byte_count then
    call('DECRBY', PREFIX .. SUBMIT_CAPACITY_KEY, format_integer(byte_count))
    return
  end
  local free_bytes = get_free_bytes(SUBMIT_MEMORY_FRACTION)
  if free_bytes < byte_count then
    raise_error('OVERLOADED', 'Redis is nearly full. Try again later, raise its maxmemory, or run `skillq jobs purge`.')
  end
  call('SET', PREFIX .. SUBMIT_CAPACITY_KEY, format_integer(free_bytes - byte_count), 'PX', CAPACITY_TTL_MS)
end

-- Returns what the jobs on `route` share. It is their metatable, and has the other arguments of `create_job`.
local function build_job_template(route)
  local deadline = command.start_by_s and command.start_by_s * SECOND
  if command.start_within_s then deadline = NOW + command.start_within_s * SECOND end
  local record = {
    digest = route.digest,
    pin = route.pin,
    why = route.reason,
    pinned = route.pinned_digests,
    tried = route.compared_digests,
    at_most_once = route.at_most_once,
    priority = command.priority,
    deadline = deadline and format_integer(deadline),
    webhook = command.webhook,
    key = command.idempotency_key,
    rounds = command.rounds,
    trace = command.trace,
    project = command.project,
    bearer = command.token_id,
    traceparent = command.traceparent,
    retry_of = command.retry_of,
    replay_of = command.replay_of,
    hidden_by = command.masking_digests,
    schedule = firing and firing.schedule_key,
    question = parent_call and parent_call.question,
    inboxes = payload.inbox,
    adjusted = payload.adjusted_fields,
    files = payload.file_names and #file_names,
  }
  if route.digest ~= payload.route.digest and skill.kind ~= 'workflow' then record.spare = payload.route.digest end
  local needs_approval = apply_skill_settings(record)
  if parent then -- A call submits exactly one job.
    record.callers = (parent.callers or 0) + 1
    record.origin = parent.origin or parent.id
    record.call_key = parent_call.call_key
    if record.at_most_once then store_call_record(record.origin, record.call_key, parent_call.call_record) end
    link_child_job(parent, ARGV[first_job_index], record)
    count_children(parent, 1)
  elseif record.at_most_once or load_skill(route.digest).calls then
    -- For was_restored.lua. A firing that was due before Redis started may have run before that restart.
    record.redis_run_id = get_redis_run_id()
    if firing and firing.at_s <= get_redis_start_s() then record.due_before_restart = 1 end
  end
  return {__index = record, record_fields = flatten_fields(record), needs_approval = needs_approval}
end

-- Gives the new `job` the step results and files, or else the call records, of the job that it retries.
local function copy_retried_state(job)
  if not command.is_resume then return copy_call_records(command.retry_of, job.id) end
  for _, key_prefix in ipairs({RUN_RESULTS_PREFIX, RUN_FILES_PREFIX}) do
    call('COPY', PREFIX .. key_prefix .. command.retry_of, PREFIX .. key_prefix .. job.id)
    call('PERSIST', PREFIX .. key_prefix .. job.id)
  end
  local files_key = RUN_FILES_PREFIX .. job.id
  for _, url in ipairs(list_blob_urls(files_key)) do add_blob_reference(url, files_key) end
  expire_resumed_runs(job, nil)
end

-- Creates the job at `index` of ARGV, on the stable route or on that of the canary which it was drawn for.
local function submit_job(index, due_at)
  local id, stable_input = ARGV[index], ARGV[index + 1]
  local assignment = payload.canary_assignments and payload.canary_assignments[id]
  local route = payload.route
  if assignment and assignment.route_number then
    route = payload.canary_routes[assignment.route_number]
  elseif assignment then
    count_canary_rejection(skill.name)
  end
  route.job_template = route.job_template or build_job_template(route)
  local template = route.job_template
  local job = setmetatable({id = id}, template)

  local data = {input = stable_input, context = command.context, secrets = command.secrets, request = command.request}
  if assignment and assignment.input then
    data.input = assignment.input
    if job.spare then data.spare = stable_input end
  end
  if command.retry_of then copy_retried_state(job) end
  if skill.kind == 'workflow' then
    data.pins = route.pins
    data.links = payload.links
    for position, link in ipairs(cjson.decode(payload.links)) do
      store_file(RUN_FILES_PREFIX .. id, link.sha256, ARGV[1 + position])
    end
  else
    for position, name in ipairs(file_names) do store_file(JOB_DATA_PREFIX .. id, 'in:' .. name, ARGV[1 + position]) end
  end
  create_job(job, template.record_fields, data, due_at, template.needs_approval)
end

-- Checks.
local job_indexes = find_new_jobs()
if not job_indexes[1] then return {'created'} end
if payload.revision and payload.revision ~= initial_revision then return {'stale'} end
if parent_call then
  if not lease_owns_job(parent_call.lease_token, parent) then
    raise_error('CANCELLED', 'The job that made this call has been stopped.')
  end
  local limit_message = check_child_limits(parent, 1, true)
  if limit_message then raise_error('TOO_LARGE', limit_message) end
end
local duplicate_id = find_duplicate_job()
if duplicate_id then return {'duplicate', duplicate_id} end
if command.is_resume then
  local resumed_run = load_job(command.retry_of)
  if not resumed_run then raise_error('JOB_NOT_FOUND', 'Job ' .. command.retry_of .. ' no longer exists.') end
  if resumed_run.results_dropped then
    raise_error('CONFLICT', 'Job ' .. resumed_run.id .. ' cannot be resumed, because its step results were deleted. ' ..
      'Submit it again to repeat all its steps.')
  end
end
if firing and tonumber(call('ZSCORE', PREFIX .. 'schedules:next', firing.schedule_key)) ~= firing.at_s * SECOND then
  return {'fired'}
end
local limited_reply = command.token_id and not parent and apply_token_limits(job_indexes)
if not job_indexes[1] then return limited_reply end
reserve_memory()

-- Writes.
local due_at = command.start_at_s and command.start_at_s * SECOND or NOW + (command.delay_s or 0) * SECOND
if command.token_id then
  -- A call or a firing over the token's rate is delayed until it is within the rate.
  due_at = math.max(due_at, math.floor(consume_quota(command.token_id, #job_indexes)))
end
for _, index in ipairs(job_indexes) do submit_job(index, due_at) end

local first_id = ARGV[job_indexes[1]]
if not parent then
  append_audit_entry(command.project, command.token_id, 'call',
    'skill', skill.name, 'job_id', first_id, 'jobs', format_integer(#job_indexes))
end
if command.content_key then
  call('SET', PREFIX .. CONTENT_KEY_PREFIX .. command.content_key, first_id, 'EX', CONTENT_KEY_TTL_S)
end
if command.idempotency_key then
  call('SET', PREFIX .. IDEMPOTENCY_KEY_PREFIX .. command.idempotency_key,
    first_id .. ' ' .. table.concat(payload.fingerprints, ' '))
end
if command.retry_of and call('EXISTS', PREFIX .. JOB_PREFIX .. command.retry_of) == 1 then
  call('HSET', PREFIX .. JOB_PREFIX .. command.retry_of, 'retried_as', first_id)
end
if firing then
  call('ZADD', PREFIX .. 'schedules:next', format_integer(firing.next_at_s * SECOND), firing.schedule_key)
  call('HSET', PREFIX .. 'schedules:last', firing.schedule_key, first_id)
end
return limited_reply or {'created'}
