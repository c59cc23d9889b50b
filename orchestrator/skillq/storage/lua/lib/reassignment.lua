-- Moves a job that is not running to another version of its skill.
-- uses: job_hierarchy

-- Makes `job` run the version `digest`, and requests approval if that version needs it.
--   input      the JSON that the new version accepted, or nil or false to keep the stored input
--   reason     the start of a sentence for the trace. It must need no JSON escaping
--   to_front   requeue a queued job at the front of its new subqueue
local function reassign_job(job, digest, input, reason, to_front)
  local skill = load_skill(digest)
  local job_key = PREFIX .. JOB_PREFIX .. job.id
  local is_queued = job.status == 'queued'
  append_trace_event(job, 'decision', ',"summary":"' .. reason .. ', so it goes to ' .. skill.version .. '."')
  if is_queued then remove_from_subqueue(job) end
  if job.spare then call('SREM', PREFIX .. FALLBACK_JOBS_PREFIX .. job.digest, job.id) end
  -- The new version may not mark the same fields as writeOnly.
  if load_skill(job.digest).hides then
    call('HSET', job_key, 'hidden_by', (job.hidden_by or '') .. ' ' .. job.digest)
  end

  update_open_counts(job, -1)
  job.digest = digest
  job.version = skill.version
  job.domain = skill.domain
  update_open_counts(job, 1)
  call('HSET', job_key, 'digest', digest, 'version', job.version, 'domain', job.domain)
  if input then call('HSET', PREFIX .. JOB_DATA_PREFIX .. job.id, 'input', input) end
  if skill.at_most_once then call('HSET', job_key, 'at_most_once', '1') end

  if skill.confirm and not job.asking and not job.decided_by then
    call('ZREM', PREFIX .. 'due', job.id)
    request_approval(job)
  elseif is_queued then
    enqueue_job(job, to_front)
  end
end
