-- Applies one update of a workflow run: stores its state, cancels and starts steps, and perhaps ends the run.
-- uses: job_creation job_claim
--
-- ARGV: a header as JSON, the run's state, its outcome, a result key and a result for each result that the engine
--       computed, then for each new step: its id, its fields as JSON, its input, the links to its files.
-- The header, which workflows/state_update.py builds:
--   id, revision, worker   the run, the revision that the update was computed from, and who computed it
--   result_count           the number of computed results in ARGV
--   consumed_count         the number of completed steps that the update has consumed
--   cancel                 the ids of the steps to cancel
--   trace_events           trace events, each a JSON object
--   progress, secrets      as JSON: the run's progress, and the writeOnly values of its input and output
--   has_more_work          the run is due again at once
--   end_status, code       if the run ends: `success`, `error` or `retryable`, and the error code;
--                          or `unconfirmed` if it must wait for approval
--   lease_s                if present, also claim a workflow that is now due, for this long
--   claim                  if present and no workflow is claimed, also claim jobs with this `ClaimRequest`
-- A step's fields are those of its job record, and also:
--   spare_input            for a canary's job: the input for the stable version, if that differs
--   refused                the canary rejected the input, so the step runs the stable version
--   secrets, large_values  the writeOnly values that it may hold; the spans for `share_input`
-- Returns {'ok', 'stale' or 'full', the reply of `claim_due_workflow` or nil, the reply of `claim_jobs` or nil}.
-- Invariant: of all updates that were computed from one revision, at most one is applied.

local FULL_RETRY_DELAY_S = 0.5
local FIRST_RESULT_INDEX = 4

local header = cjson.decode(ARGV[1])
local state_json, outcome = ARGV[2], ARGV[3]
local run = load_job(header.id)
local first_step_index = FIRST_RESULT_INDEX + 2 * header.result_count
local new_step_count = (#ARGV - first_step_index + 1) / 4

local function start_step(context, id, fields_json, input, links)
  local step = cjson.decode(fields_json)
  local data = {input = input, context = context or nil, secrets = step.secrets, spare = step.spare_input}
  local is_rejected_by_canary, large_value_spans = step.refused, step.large_values
  step.secrets, step.spare_input, step.refused, step.large_values = nil, nil, nil, nil

  if step.spare and is_canary_withdrawn(step.digest) then
    step.digest, step.spare = step.spare, nil
    if data.spare then
      data.input, data.spare = data.spare, nil
      large_value_spans = {} -- They were located in the canary's input.
    end
  end
  if is_rejected_by_canary then count_canary_rejection(load_skill(step.digest).name) end
  if large_value_spans then
    step.input_bytes = #data.input
    data.input = share_input(run.root or run.id, data.input, large_value_spans)
  end
  if step.files then data.links = links end
  step.home = run.home or run.id
  local needs_approval = apply_skill_settings(step)
  link_child_job(run, id, step)

  -- Steps count against the token's rate. A step over the rate is delayed, and not rejected.
  local due_at = NOW
  if step.bearer and step.kind ~= 'approval' then due_at = consume_quota(step.bearer, 1) end
  local record_fields = flatten_fields(step)
  step.id = id
  jobs[id] = step -- The claim at the end of this script need not read it back.
  create_job(step, record_fields, data, due_at, needs_approval)
end

-- Stores the new revision of the run, with its state, progress, trace events and computed results.
local function store_run_state()
  run.revision = call('HINCRBY', PREFIX .. JOB_PREFIX .. run.id, 'revision', '1')
  for _, event_json in ipairs(header.trace_events) do
    append_trace_event(run, 'decision', ',' .. string.sub(event_json, 2, -2))
  end
  local result_fields = {(run.path or '') .. 'state', state_json}
  for index = FIRST_RESULT_INDEX, first_step_index - 1 do result_fields[#result_fields + 1] = ARGV[index] end
  call_in_chunks('HSET', PREFIX .. RUN_RESULTS_PREFIX .. (run.home or run.id), result_fields)
  local data_key = PREFIX .. JOB_DATA_PREFIX .. run.id
  call('HSET', data_key, 'state', state_json, 'progress', header.progress)
  if header.secrets then call('HSET', data_key, 'secrets', header.secrets) end
  run.secrets = header.secrets
end

-- Ends the run as the header says, or schedules its retry.
local function finish_run()
  local runtime_s = (NOW - run.created) / SECOND
  if header.end_status == 'success' then return finish_job(run, 'success', nil, outcome, runtime_s) end
  if header.end_status == 'retryable' and retry_later(run, header.code, outcome) then return end
  finish_job(run, header.code == 'CANCELLED' and 'cancelled' or 'error', header.code, outcome, runtime_s)
end

-- Returns the status for the reply.
local function apply_update()
  if not run or FINAL_STATUSES[run.status] or tonumber(run.revision or 0) ~= header.revision then return 'stale' end
  if header.end_status == 'unconfirmed' then
    cancel_descendants(run)
    request_approval(run)
    return 'stale'
  end
  if run.status == 'queued' and has_missed_deadline(run) then
    expire_job(run)
    return 'stale'
  end
  if new_step_count > 0 and get_submit_capacity() < 0 then
    call('ZADD', PREFIX .. DUE_WORKFLOWS_KEY, format_integer(NOW + FULL_RETRY_DELAY_S * SECOND), run.id)
    return 'full'
  end
  if run.status == 'queued' then start_attempt(run, header.worker) end
  local limit_message = new_step_count > 0 and check_child_limits(run, new_step_count, false)
  if limit_message then
    fail_job(run, 'TOO_LARGE', limit_message)
    return 'stale'
  end

  local completed_key = PREFIX .. COMPLETED_STEPS_PREFIX .. run.id
  if header.consumed_count > 0 then call('LTRIM', completed_key, format_integer(header.consumed_count), '-1') end
  for _, id in ipairs(header.cancel) do cancel_child(id, run.skill .. ' no longer needs it.') end
  store_run_state() -- After the cancellations, because a computed result overrides that of a cancelled step.
  if new_step_count > 0 then
    local context = share_context(run.root or run.id, call('HGET', PREFIX .. JOB_DATA_PREFIX .. run.id, 'context'))
    count_children(run, new_step_count)
    for index = first_step_index, #ARGV, 4 do start_step(context, unpack(ARGV, index, index + 3)) end
  end

  if header.end_status then
    finish_run() -- This also releases the claim on the run.
  else
    call('ZREM', PREFIX .. DUE_WORKFLOWS_KEY, run.id)
    if header.has_more_work or call('EXISTS', completed_key) == 1 then mark_workflow_due(run.id) end
  end
  return 'ok'
end

-- Claims jobs for the slot that sent the update, so that it runs the next step without another round trip.
local function claim_next_jobs(request)
  -- A successful claim wakes other slots itself if more jobs are queued, so these signals are withheld until then.
  local withheld_domains = {}
  for domain in string.gmatch(request.domains, '%S+') do
    withheld_domains[domain] = pending_wakeups[domain]
    pending_wakeups[domain] = nil
  end
  update_subqueue_index()
  local claim_reply = claim_jobs(request)
  if not claim_reply[2] then
    for domain in pairs(withheld_domains) do wake_consumers(domain) end
  end
  return claim_reply
end

local status = apply_update()
local workflow_reply = header.lease_s and claim_workflow_made_due(header.lease_s) or false
if workflow_reply or not header.claim then return {status, workflow_reply, false} end
return {status, false, claim_next_jobs(header.claim)}
