-- Reads jobs, skill versions, the cluster policy and canaries, each at most once in a script.
--
-- A job is a table of the fields of job:ID, which are strings when they come from Redis. Absent means nil.
--   skill, version, digest, domain, priority   what to run, and in which queue
--   status, created, changed, started, code    its state, and the error code of a final job
--   kind                  'workflow' or 'approval'; nil for a job that a slot executes
--   project, bearer       the project and the token id of its request; nil for the operator
--   token, worker         the lease token and the worker of its latest attempt
--   attempts, failures, lost, deferrals   counts of attempts: all, retried, lost with their worker, deferred
--   due, deadline, timeout_s, retries     when to queue it, when it must have started, and its step's settings
--   lane                  its subqueue (subqueues.lua)
--   asking, question, decided_by          it has a pending approval; the text to show; who decided
--   parent, root, depth, has_children, descendants   its position in its request's job tree (job_hierarchy.lua)
--   callers               its call depth: how many running skills wait for it
--   home, slot, step      for a step: the root workflow's id, its result key there, and the step's id
--   path, revision        for a workflow: the prefix of its result keys, and the number of its applied updates
--   pinned, pin, why      the digests that a workflow can run; the version that was named; why this version
--   tried, spare          the digests that a canary compares; the stable fallback version's digest
--   noted, untraced       it has trace events; its request's trace omits it
--   key, retry_of, retried_as, replay_of, schedule, trace, rounds   links to where it came from
--   hidden_by             earlier versions whose writeOnly fields also apply to it
--   origin, call_key      for a call: the outermost caller's id, and the key of its call record
--   input_dropped, results_dropped        its input, or its steps' results, were deleted to free memory
--   files, adjusted       the number of its input files; the input fields that validation adjusted
--   traceparent           the caller's W3C trace context
--   redis_run_id, due_before_restart      evidence that it may have run before Redis restarted (was_restored.lua)
--   inboxes, webhook      where its result is sent

local FINAL_STATUSES = {success = true, error = true, cancelled = true}
local CONTENT_KEY_TTL_S = 400 * DAY_S -- Counted from the last use of the content key.

-- One table for each job, so that a change made through a parent or a child is visible to all.
local jobs = {}

-- Returns the job `id`, or nil.
local function load_job(id)
  local job = jobs[id]
  if job then return job end
  job = read_hash(JOB_PREFIX .. id)
  if job then
    job.id = id
    jobs[id] = job
  end
  return job
end

local skills = {}

-- Returns the execution policy of the version `digest`, with its `mean_runtime_s` if that is known.
-- For an unknown digest, the table has no `name`.
local function load_skill(digest)
  local skill = skills[digest]
  if not skill then
    local policy_json = call('HGET', PREFIX .. SKILL_PREFIX .. digest, 'policy')
    skill = policy_json and cjson.decode(policy_json) or {}
    skill.mean_runtime_s = tonumber(call('HGET', PREFIX .. MEAN_RUNTIME_KEY, digest))
    skills[digest] = skill
  end
  return skill
end

-- Makes the next `load_skill(digest)` read from Redis again.
local function invalidate_skill(digest)
  skills[digest] = nil
end

local function needs_sandbox(skill)
  return skill.kind == 'typed' or skill.kind == 'script'
end

-- Returns the JSON of results.Result for `job`. `outcome` is a JSON object with at least one member.
local function encode_result(job, outcome)
  return '{"job_id":"' .. job.id .. '","skill":"' .. job.skill .. '","version":"' .. job.version ..
    '","status":"' .. job.status .. '","attempts":' .. (job.attempts or '0') .. ',' .. string.sub(outcome, 2)
end

-- Returns the JSON outcome of a job that failed with `code`.
local function encode_failure(code, message)
  return '{"error":{"code":"' .. code .. '","message":' .. cjson.encode(message) ..
    (code == 'TIMEOUT' and ',"retryable":true}}' or '}}')
end

local cached_policy_settings

local function get_policy_settings()
  if not cached_policy_settings then
    local values = call('HMGET', PREFIX .. POLICY_KEY,
      'success_s', 'failure_s', 'recording', 'spans_until', 'unserved_s', 'policy_version')
    cached_policy_settings = {
      success_s = tonumber(values[1]) or DAY_S,
      failure_s = tonumber(values[2]) or 7 * DAY_S,
      recording = values[3] ~= '0',
      exports_spans = (tonumber(values[4]) or 0) > NOW,
      unserved_s = tonumber(values[5]) or DAY_S,
      policy_version = values[6] or '',
    }
  end
  return cached_policy_settings
end

-- Returns how long a job with the final `status` is kept.
local function get_retention_s(status)
  local settings = get_policy_settings()
  return status == 'success' and settings.success_s or settings.failure_s
end

local cached_canaries = {}

-- Returns the canary of the skill `name` as {canary = digest, stable = digest, percent, since}, or false.
local function load_canary(name)
  if cached_canaries[name] == nil then
    local canary_json = call('HGET', PREFIX .. CANARIES_KEY, name)
    cached_canaries[name] = canary_json and cjson.decode(canary_json)
  end
  return cached_canaries[name]
end

-- Returns whether the canary `digest` must get no jobs: it was rolled back, or it is a function that no worker has.
local function is_canary_withdrawn(digest)
  local skill = load_skill(digest)
  if call('HGET', PREFIX .. 'release:' .. (skill.name or ''), digest) == 'rolled back' then return true end
  return skill.kind == 'function' and call('HEXISTS', PREFIX .. SKILL_PREFIX .. digest, 'was_served') == 0
end
