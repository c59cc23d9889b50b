-- Cancels, approves or rejects jobs.
-- uses: job_hierarchy visibility
--
-- ARGV: 'cancel', 'approve' or 'reject'; the actor's name; the reason; a nonce; the actor's project; its token id;
--       '1' if it may decide for every project; then job ids. An id may be followed by a space and the time of an
--       approval request, and the decision then applies only to that request.
-- Returns for each id 1 if the decision applied, 0 if it was too late, -1 if the actor can see no such job.
-- An approval or a rejection of a parent applies to the visible descendant that has waited longest.
-- Invariant: a final job never changes, and only a job with a pending approval is approved or rejected.

local APPLIED = 1
local TOO_LATE = 0
local NOT_FOUND = -1

local decision, actor, reason, nonce, project, token_id = unpack(ARGV, 1, 6)
local has_all_projects = ARGV[7] == '1'
local message_suffix = reason ~= '' and ': ' .. reason or '.'
local viewer = load_viewer(token_id)

-- Returns the id of the visible descendant of `job` whose approval has been pending longest, or nil.
local function find_longest_waiting(job)
  local last_rank = viewer and -1 or 0
  for _, id in ipairs(call('ZRANGE', PREFIX .. PENDING_APPROVALS_PREFIX .. job.id, 0, last_rank)) do
    if is_visible(viewer, id) then return id end
  end
  return nil
end

local function execute_decision(job)
  append_audit_entry(job.project, token_id, 'decision',
    'skill', job.skill, 'job_id', job.id, 'detail', decision, 'by', actor)
  append_trace_event(job, decision, ',"by":' .. cjson.encode(actor) .. ',"reason":' .. cjson.encode(reason))
  if decision == 'cancel' then
    -- A running job keeps its lease, and counts against a concurrency limit, until its worker has stopped it.
    return fail_job(job, 'CANCELLED', 'The job was cancelled' .. message_suffix)
  end
  job.decided_by = actor
  call('HSET', PREFIX .. JOB_PREFIX .. job.id, 'decided_by', actor)
  if decision == 'reject' then
    fail_job(job, 'REJECTED', actor .. ' rejected the job' .. message_suffix)
  elseif job.kind == 'approval' then
    finish_job(job, 'success', nil, '{"data":null}')
  else
    clear_approval_request(job)
    enqueue_or_schedule(job, tonumber(job.due or 0))
  end
end

-- Returns the reply for the job `id`. `requested_at` is the time of the approval request to decide, or nil for any.
local function apply_decision(id, requested_at)
  local job = load_job(id)
  if not job or not (has_all_projects or job.project == project) or not is_visible(viewer, id) then return NOT_FOUND end
  if job.nonce == nonce then return APPLIED end -- This call is a repeat, because its reply was lost.
  if FINAL_STATUSES[job.status] then return TOO_LATE end
  if requested_at and not (job.asking and job.changed == requested_at) then return TOO_LATE end
  local descendant_id
  if decision ~= 'cancel' and not job.asking then
    descendant_id = find_longest_waiting(job)
    if not descendant_id then return TOO_LATE end
  end
  call('HSET', PREFIX .. JOB_PREFIX .. id, 'nonce', nonce)
  if descendant_id then return apply_decision(descendant_id) end
  execute_decision(job)
  return APPLIED
end

local reply = {}
for index = 8, #ARGV do
  local id, requested_at = string.match(ARGV[index], '^(%S+) (%d+)$')
  reply[#reply + 1] = apply_decision(id or ARGV[index], requested_at)
end
return reply
