-- Parent and child jobs: the steps of a workflow, and the calls of a skill. Also the claim of a workflow that is due.
-- uses: job_state
--
-- A child has the fields `parent`, `root` and `depth`. A step also has `home`, the id of the root workflow, whose
-- run:ID and files:ID keys hold what steps pass on; and `slot`, its result key in run:ID.
-- job_state.lua declares the functions that have no `local` here.
-- Invariant: a final job has no unfinished child.

local MAX_NESTING_DEPTH = 16
local MAX_DESCENDANTS = 1000000
local MAX_TRACED_JOBS = 1000
local MAX_TRACED_FAILURES = 100 -- In addition to MAX_TRACED_JOBS.
local MAX_OPEN_STEPS_WHEN_FULL = 4
local MAX_CLAIMED_RESULTS = 1000
local MAX_CLAIMED_RESULT_BYTES = 1048576

-- Returns whether `job` is a workflow that has started, has not ended, and does not itself wait for approval.
local function is_active_workflow(job)
  return job.kind == 'workflow' and not job.asking and (job.status == 'running' or job.status == 'waiting')
end

-- Returns the message that says why `parent` cannot have `child_count` more children, or nil if it can.
local function check_child_limits(parent, child_count, is_call)
  local is_call_too_deep = is_call and tonumber(parent.callers or 0) >= MAX_CALL_DEPTH
  if is_call_too_deep or tonumber(parent.depth or 0) >= MAX_NESTING_DEPTH then
    return 'Calls nest at most ' .. MAX_CALL_DEPTH .. ' deep, and ' .. MAX_NESTING_DEPTH ..
      ' deep together with workflows.'
  end
  local descendant_count = parent.descendants
  if parent.root then descendant_count = call('HGET', PREFIX .. JOB_PREFIX .. parent.root, 'descendants') end
  if tonumber(descendant_count or 0) + child_count > MAX_DESCENDANTS then
    return 'One request can lead to at most ' .. MAX_DESCENDANTS .. ' jobs.'
  end
  return nil
end

local traced_job_counts = {} -- By root id.

-- Lists the job `id` in the trace of `root_id`. Returns false if the trace has `max_count` jobs already.
local function add_to_trace(root_id, id, max_count)
  local key = PREFIX .. TRACED_DESCENDANTS_PREFIX .. root_id
  traced_job_counts[root_id] = traced_job_counts[root_id] or call('LLEN', key)
  if traced_job_counts[root_id] >= max_count then return false end
  traced_job_counts[root_id] = call('RPUSH', key, id)
  return true
end

-- Registers `id` as a child of `parent`, and copies the inherited fields into its record `child`.
local function link_child_job(parent, id, child)
  child.parent = parent.id
  child.root = parent.root or parent.id
  child.depth = (parent.depth or 0) + 1
  child.priority = parent.priority
  child.project = parent.project
  child.bearer = parent.bearer
  child.replay_of = parent.replay_of
  child.traceparent = parent.traceparent
  child.callers = child.callers or parent.callers
  child.tried = child.tried or parent.tried
  if not add_to_trace(child.root, id, MAX_TRACED_JOBS) then child.untraced = 1 end
  call('SADD', PREFIX .. 'children:' .. parent.id, id)
end

-- Records that `parent` has `child_count` more children.
local function count_children(parent, child_count)
  if not parent.has_children then call('HSET', PREFIX .. JOB_PREFIX .. parent.id, 'has_children', '1') end
  parent.has_children = 1
  call('HINCRBY', PREFIX .. JOB_PREFIX .. (parent.root or parent.id), 'descendants', format_integer(child_count))
end

-- Lets a worker advance the workflow `id`. If a worker has claimed it, that worker's update makes it due again.
function mark_workflow_due(id)
  call('ZADD', PREFIX .. DUE_WORKFLOWS_KEY, 'NX', format_integer(NOW), id)
  wake_consumers(WORKFLOW_CHANNEL)
end

-- Tells each ancestor whether `job` has a pending approval. A workflow is waiting while any descendant has one.
function propagate_approval_state(job)
  local ancestor = job.parent and load_job(job.parent)
  while ancestor do
    local approvals_key = PREFIX .. PENDING_APPROVALS_PREFIX .. ancestor.id
    if job.asking then
      call('ZADD', approvals_key, format_integer(NOW + transition_count), job.id)
    else
      call('ZREM', approvals_key, job.id)
    end
    local status = call('EXISTS', approvals_key) == 1 and 'waiting' or 'running'
    if is_active_workflow(ancestor) and ancestor.status ~= status then set_status(ancestor, status) end
    ancestor = ancestor.parent and load_job(ancestor.parent)
  end
end

local function cancel_child(id, reason)
  local child = load_job(id)
  if child and not FINAL_STATUSES[child.status] then
    fail_job(child, 'CANCELLED', 'The job was cancelled: ' .. reason)
  end
end

-- Cancels all unfinished descendants of `job`. If it is a workflow, an update that is in progress becomes stale.
function cancel_descendants(job)
  local children_key = PREFIX .. 'children:' .. job.id
  for _, id in ipairs(call('SMEMBERS', children_key)) do
    cancel_child(id, 'its parent ' .. job.skill .. ' has stopped.')
  end
  call('UNLINK', children_key, PREFIX .. COMPLETED_STEPS_PREFIX .. job.id, PREFIX .. PENDING_APPROVALS_PREFIX .. job.id)
  if job.kind ~= 'workflow' then return end
  call('ZREM', PREFIX .. DUE_WORKFLOWS_KEY, job.id)
  job.revision = call('HINCRBY', PREFIX .. JOB_PREFIX .. job.id, 'revision', '1')
end

-- Tells the parent of the finished `job`. For a step, stores its result and makes the workflow due.
local function notify_parent(job, outcome)
  local parent = load_job(job.parent)
  if not parent then return end
  if job.untraced then
    call('RPUSH', PREFIX .. 'untraced:' .. job.root, job.id)
    if job.status == 'error' then add_to_trace(job.root, job.id, MAX_TRACED_JOBS + MAX_TRACED_FAILURES) end
  end
  call('SREM', PREFIX .. 'children:' .. parent.id, job.id)
  if not job.slot then return end
  if job.decided_by then
    outcome = '{"decided_by":' .. cjson.encode(job.decided_by) .. ',' .. string.sub(outcome, 2)
  end
  if job.secrets then outcome = '{"secrets":' .. job.secrets .. ',' .. string.sub(outcome, 2) end
  call('HSET', PREFIX .. RUN_RESULTS_PREFIX .. job.home, job.slot, encode_result(job, outcome))
  if is_active_workflow(parent) then
    call('RPUSH', PREFIX .. COMPLETED_STEPS_PREFIX .. parent.id, job.slot)
    mark_workflow_due(parent.id)
  end
end

-- Cancels the descendants of the finished `job`. Then notifies its parent or, for a root job, expires its tree.
function finish_in_hierarchy(job, outcome, retention_s)
  if job.has_children or job.kind == 'workflow' then cancel_descendants(job) end
  if job.kind == 'workflow' and not job.home then
    -- The steps' results are kept only for a retry to resume from.
    call('EXPIRE', PREFIX .. RUN_RESULTS_PREFIX .. job.id, job.status == 'success' and 0 or retention_s)
    call('EXPIRE', PREFIX .. RUN_FILES_PREFIX .. job.id, retention_s)
  end
  if job.parent then return notify_parent(job, outcome) end
  local expires_at = job.changed + retention_s * SECOND
  if job.has_children then expire_job_tree(job.id, expires_at) end
  if job.retry_of then expire_resumed_runs(job, expires_at) end
end

-- Returns how many steps `workflow` may start now, or nil if there is no limit.
local function get_step_capacity(workflow)
  local children_key = PREFIX .. 'children:' .. workflow.id
  local capacity
  local max_open = workflow.bearer and load_token(workflow.bearer).max_open
  if max_open then
    -- A workflow without a child to wait for may always start one step, or it would never end.
    local min_capacity = call('EXISTS', children_key) == 1 and 0 or 1
    capacity = math.max(max_open - get_token_job_count(workflow.bearer), min_capacity)
  end
  if get_submit_capacity() <= 0 then
    -- The run continues a few steps at a time, so that its queued steps cannot use up the memory they need to finish.
    capacity = math.min(capacity or math.huge, math.max(MAX_OPEN_STEPS_WHEN_FULL - call('SCARD', children_key), 0))
  end
  return capacity
end

-- Claims a workflow that is due, or returns false. Other workers skip it for `lease_s`, which only saves work:
-- commit_workflow_update.lua rejects a second update of the same revision.
-- Returns {its record as JSON, its state or '', the time, then the result key and the result of each completed step}.
-- The record also has `policy_version`, and as `room` the number of steps that it may start.
local function claim_due_workflow(lease_s)
  local due_ids = range_by_max_score(DUE_WORKFLOWS_KEY, format_integer(NOW), '2')
  -- Another workflow runner needs a signal only if a second workflow is due.
  if due_ids[2] then wake_consumers(WORKFLOW_CHANNEL) else pending_wakeups[WORKFLOW_CHANNEL] = nil end
  if not due_ids[1] then return false end
  local workflow = load_job(due_ids[1])
  if not workflow then
    call('ZREM', PREFIX .. DUE_WORKFLOWS_KEY, due_ids[1]) -- The job record was deleted by hand.
    return false
  end
  call('ZADD', PREFIX .. DUE_WORKFLOWS_KEY, format_integer(NOW + lease_s * SECOND), workflow.id)
  workflow.room = get_step_capacity(workflow)
  workflow.policy_version = get_policy_settings().policy_version

  local results_key = PREFIX .. RUN_RESULTS_PREFIX .. (workflow.home or workflow.id)
  local state = call('HGET', results_key, (workflow.path or '') .. 'state') or ''
  local reply = {cjson.encode(workflow), state, format_integer(NOW)}
  local byte_count = 0
  local completed_key = PREFIX .. COMPLETED_STEPS_PREFIX .. workflow.id
  for _, result_key in ipairs(call('LRANGE', completed_key, '0', MAX_CLAIMED_RESULTS - 1)) do
    local result_json = call('HGET', results_key, result_key) or ''
    reply[#reply + 1] = result_key
    reply[#reply + 1] = result_json
    byte_count = byte_count + #result_json
    if byte_count > MAX_CLAIMED_RESULT_BYTES then break end
  end
  return reply
end

-- Like `claim_due_workflow`, but only if this script has made a workflow due.
local function claim_workflow_made_due(lease_s)
  if not pending_wakeups[WORKFLOW_CHANNEL] then return false end
  return claim_due_workflow(lease_s)
end
