-- Records what is kept of a job besides its result: trace events, spans, counters, call logs and profile samples.
-- uses: loaders
--
-- Invariant: no counter holds a caller's text. A request text goes only to the call log of the project that sent it.

local MAX_TRACE_EVENTS = 500
local MAX_TRACED_OUTCOME_BYTES = 8192
local MAX_TRACED_LOG_BYTES = 2000
local MAX_COUNTER_FIELDS = 1000
local MAX_LOGGED_CALLS = 300
local CALL_LOG_TTL_S = 30 * DAY_S
local SAMPLES_PER_PROFILE = 500
local MAX_PROFILE_SAMPLES = 5000
local PROFILE_SAMPLES_TTL_S = 400 * DAY_S
local MAX_SPANS = 50000
local SPANS_TTL_S = 3600
-- Errors that say nothing about the quality of a version.
local EXTERNAL_ERROR_CODES = ' INVALID_INPUT CANCELLED REJECTED EXPIRED VERSION_UNAVAILABLE '

-- Adds an event to the trace of `job`. `extra_members` is JSON object members with a leading comma, or ''.
local function append_trace_event(job, kind, extra_members)
  if not get_policy_settings().recording then return end
  local key = PREFIX .. 'trace:' .. job.id
  local event_json = '{"us":' .. format_integer(NOW) .. ',"kind":"' .. kind .. '"' .. extra_members .. '}'
  if call('RPUSH', key, event_json) > MAX_TRACE_EVENTS then call('RPOP', key) end
  if not job.noted then call('HSET', PREFIX .. JOB_PREFIX .. job.id, 'noted', '1') end
  job.noted = 1
end

-- Adds to the trace of `job` an attempt that is not its last one. A large `outcome` is truncated.
local function trace_failed_attempt(job, code, outcome)
  if #outcome > MAX_TRACED_OUTCOME_BYTES then
    local decoded = cjson.decode(outcome)
    outcome = cjson.encode({
      error = {code = code, message = decoded.error.message},
      stdout = string.sub(decoded.stdout or '', -MAX_TRACED_LOG_BYTES),
      stderr = string.sub(decoded.stderr or '', -MAX_TRACED_LOG_BYTES),
    })
  end
  append_trace_event(job, 'attempt', ',"attempt":' .. job.attempts .. ',"worker":"' .. job.worker .. '","started":' ..
    (job.started or job.created) .. ',"outcome":' .. outcome)
end

-- Adds `duration_s` to the histogram `metric` of `domain`, which monitoring/overview.py reads.
local function observe_duration(domain, metric, duration_s)
  local bucket = 1
  while HISTOGRAM_BOUNDS_S[bucket] and duration_s > HISTOGRAM_BOUNDS_S[bucket] do bucket = bucket + 1 end
  local key = DOMAIN_METRICS_PREFIX .. domain
  increment_counter(key, string.format('%s:%d', metric, bucket), 1)
  increment_counter(key, metric .. ':us', math.floor(duration_s * SECOND))
end

-- Counts an outcome in the hash `key`, in fields that start with `field_prefix`. analytics/outcome_stats.py reads them.
-- Runtimes have four buckets for each doubling. Once the hash is full, new error codes are counted as OTHER.
local function count_outcome(key, field_prefix, status, code, runtime_s)
  local bucket = 0
  if runtime_s > 0 then bucket = math.max(math.ceil(4 * math.log(runtime_s * SECOND) / math.log(2)), 1) end
  increment_counter(key, string.format('%s%s:%d', field_prefix, status, bucket), 1)
  if not code then return end
  local field = field_prefix .. 'code:' .. code
  if call('HEXISTS', PREFIX .. key, field) == 0 and call('HLEN', PREFIX .. key) >= MAX_COUNTER_FIELDS then
    field = field_prefix .. 'code:OTHER'
  end
  increment_counter(key, field, 1)
end

-- Counts as an error of the canary of `name` that it rejected an input which the stable version accepts.
-- After its promotion, that call would fail.
local function count_canary_rejection(name)
  if load_canary(name) then count_outcome(CANARY_COUNTERS_PREFIX .. name, 'new ', 'error', 'INVALID_INPUT', 0) end
end

-- Counts the outcome of `job` for the canary ('new ') or the stable version ('old '), if the current stage routed it.
local function count_canary_outcome(job, status, code, runtime_s, is_external_error)
  if is_external_error and code ~= 'INVALID_INPUT' then return end
  local canary = string.find(job.tried, job.digest, 1, true) and load_canary(job.skill)
  if not canary or tonumber(job.created) < tonumber(canary.since) then return end
  local field_prefix = job.digest == canary.canary and 'new ' or job.digest == canary.stable and 'old '
  if not field_prefix then return end
  if is_external_error then status, code = 'refused', nil end
  count_outcome(CANARY_COUNTERS_PREFIX .. job.skill, field_prefix, status, code, runtime_s)
end

-- Queues `job` for export to OpenTelemetry, unless the flags of its traceparent say that it is not sampled.
local function record_span(job, status, code)
  if string.find(job.traceparent or '', '[02468ace]$') then return end
  local span_json = cjson.encode({
    id = job.id, skill = job.skill, version = job.version, domain = job.domain, project = job.project,
    status = status, code = code or nil, attempts = job.attempts, worker = job.worker,
    created = job.created, started = job.started, ended = format_integer(NOW),
    step = job.step, parent = job.parent, root = job.root, traceparent = job.traceparent,
  })
  if call('RPUSH', PREFIX .. 'spans', span_json) > MAX_SPANS then call('LPOP', PREFIX .. 'spans') end
  call('EXPIRE', PREFIX .. 'spans', SPANS_TTL_S)
end

local pending_call_logs = {} -- "PROJECT:NAME" -> entries, each "CREATED ID SUCCESS ROUNDS REQUEST".

local function flush_call_logs()
  for log_name, entries in pairs(pending_call_logs) do
    -- A running tuning experiment also keeps the first calls that were created after its start.
    local experiment_key = PREFIX .. 'after:' .. log_name
    local experiment_start = tonumber(call('LINDEX', experiment_key, '0'))
    if experiment_start then
      for _, entry in ipairs(entries) do
        local is_later = tonumber(string.match(entry, '^%d+')) > experiment_start
        if is_later and call('RPUSH', experiment_key, entry) > MAX_LOGGED_CALLS then call('RPOP', experiment_key) end
      end
    end
    local log_key = PREFIX .. 'log:' .. log_name
    local length = call('RPUSH', log_key, unpack(entries, math.max(1, #entries - MAX_LOGGED_CALLS + 1)))
    if length > 2 * MAX_LOGGED_CALLS then call('LTRIM', log_key, -MAX_LOGGED_CALLS, -1) end
    call('EXPIRE', log_key, format_integer(CALL_LOG_TTL_S))
  end
end

local pending_profile_samples = {} -- Digest -> samples, each "SUCCESS FEATURES".

local function flush_profile_samples()
  for digest, samples in pairs(pending_profile_samples) do
    local key = PREFIX .. 'runs:' .. digest
    local length = call('RPUSH', key, unpack(samples))
    local is_profile_due = length % SAMPLES_PER_PROFILE < #samples
    if is_profile_due or length == #samples then call('EXPIRE', key, PROFILE_SAMPLES_TTL_S) end
    if is_profile_due then
      if call('SADD', PREFIX .. 'profiling', digest) == 1 then call('EXPIRE', PREFIX .. 'profiling', DAY_S) end
      if length > MAX_PROFILE_SAMPLES then call('LTRIM', key, -MAX_PROFILE_SAMPLES, -1) end
    end
  end
end

-- Returns whether statistics are kept for the skill `name`. Ad-hoc workflows, with a colon in it, have none.
local function is_recorded(name)
  return get_policy_settings().recording and not string.find(name, ':', 1, true)
end

-- Records that `job` ended with `status`. The caller sets `job.input_features` if the job is sampled for the profile.
local function record_outcome(job, status, code, runtime_s)
  if get_policy_settings().exports_spans then record_span(job, status, code) end
  if job.kind == 'approval' then return end
  if not job.kind then observe_duration(job.domain, status, runtime_s) end
  local is_external_error = code and string.find(EXTERNAL_ERROR_CODES, ' ' .. code .. ' ', 1, true)
  if job.tried then count_canary_outcome(job, status, code, runtime_s, is_external_error) end
  if not is_recorded(job.skill) then return end

  local statistics_key = 'stats:' .. job.skill .. '@' .. job.version
  count_outcome(statistics_key, '', status, code, runtime_s)
  if job.rounds then increment_counter(statistics_key, 'rounds:' .. job.rounds, 1) end
  if job.replay_of or status == 'cancelled' then return end

  local success_flag = status == 'success' and '1' or '0'
  if job.input_features and not is_external_error then
    append_to_group(pending_profile_samples, job.digest, success_flag .. ' ' .. job.input_features)
    deferred_writes[flush_profile_samples] = true
  end
  local request = job.rounds and call('HGET', PREFIX .. JOB_DATA_PREFIX .. job.id, 'request') or ''
  append_to_group(pending_call_logs, (job.project or OPERATOR_PROJECT) .. ':' .. job.skill,
    job.created .. ' ' .. job.id .. ' ' .. success_flag .. ' ' .. (job.rounds or '0') .. ' ' .. request)
  deferred_writes[flush_call_logs] = true
end
