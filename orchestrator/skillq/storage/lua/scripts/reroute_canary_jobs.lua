-- Move one batch of a withdrawn canary's unstarted jobs to the stable version, which accepted their input too.
-- uses: reassignment
--
-- ARGV: the canary's digest.
-- Returns the number of jobs that were examined. Call it again until that is 0.
local BATCH_SIZE = 500
local job_ids = call('SPOP', PREFIX .. FALLBACK_JOBS_PREFIX .. ARGV[1], BATCH_SIZE)
for _, job_id in ipairs(job_ids) do
  local job = load_job(job_id)
  local is_unstarted = job and tonumber(job.attempts or 0) == 0 and not FINAL_STATUSES[job.status]
  -- The field `spare` of the job is the stable version's digest. That of its data is the input for that version.
  if is_unstarted and job.spare and load_skill(job.spare).name then
    local stable_input = call('HGET', PREFIX .. 'data:' .. job_id, 'spare')
    reassign_job(job, job.spare, stable_input, 'Its canary was withdrawn', true)
  end
end
return #job_ids
