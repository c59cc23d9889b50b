-- Creates jobs, for submissions, calls and workflow steps alike.
-- uses: job_hierarchy
--
-- A script builds the job's record (loaders.lua lists the fields), completes it with `apply_skill_settings` and, for a
-- child, with `link_child_job`, and then calls `create_job`.

-- Fills in the fields of `record` that follow from the version `record.digest`.
-- Returns whether the job needs approval before it starts.
local function apply_skill_settings(record)
  local skill = load_skill(record.digest)
  record.skill = record.skill or skill.name
  record.version = skill.version
  record.domain = skill.domain
  record.created = format_integer(NOW)
  -- An approval step has the digest of its workflow, whose other settings do not apply to it.
  if record.kind == 'approval' then return true end
  if skill.kind == 'workflow' then record.kind = 'workflow' end
  record.timeout_s = record.timeout_s or skill.timeout_s
  record.at_most_once = (record.at_most_once or skill.at_most_once) and 1 or nil
  return skill.confirm or record.question ~= nil
end

-- Stores a new job, and queues it, schedules it for `due_at`, or makes it wait for approval.
--   job             its record, with its `id`. A canary's job has the stable version's digest as `spare`
--   record_fields   the same without `id`, as `flatten_fields` returns it. The jobs of a batch share one list
--   data            the fields of data:ID. Here `spare` is the input for the stable version, if that differs
local function create_job(job, record_fields, data, due_at, needs_approval)
  call('HSET', PREFIX .. JOB_DATA_PREFIX .. job.id, unpack(flatten_fields(data)))
  if job.spare then call('SADD', PREFIX .. FALLBACK_JOBS_PREFIX .. job.digest, job.id) end
  if job.deadline then call('ZADD', PREFIX .. 'deadlines', job.deadline, job.id) end
  if needs_approval then
    request_approval(job, 'due', format_integer(due_at), unpack(record_fields))
  else
    enqueue_or_schedule(job, due_at, unpack(record_fields))
  end
  update_open_counts(job, 1)
  emit_celery_event('sent', job, ',"queue":"skillq.' .. job.domain .. '","routing_key":"skillq.' .. job.domain .. '"')
end
