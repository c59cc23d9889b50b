-- Moves queued jobs from a version that no worker has to versions that accepted their input.
-- uses: reassignment
--
-- ARGV: the old digest, the digests of the candidate versions separated by spaces, then for each job: its id, the new
--       digest ('' if every candidate rejected it), its new input ('' if unchanged), its writeOnly values as JSON
--       ('' if it has none).
-- Returns nil.
-- Invariant: a job that has meanwhile started, ended or moved is not changed.

local old_digest, candidates = ARGV[1], ARGV[2]
for index = 3, #ARGV, 4 do
  local id, new_digest, input, secrets = unpack(ARGV, index, index + 3)
  local job = load_job(id)
  if job and job.status == 'queued' and job.digest == old_digest then
    if new_digest == '' then
      call('HSET', PREFIX .. JOB_PREFIX .. id, 'rejected_by', candidates)
    elseif load_skill(new_digest).name then
      if secrets ~= '' then call('HSET', PREFIX .. JOB_DATA_PREFIX .. id, 'secrets', secrets) end
      reassign_job(job, new_digest, input ~= '' and input, 'No worker has version ' .. job.version, false)
    end
  end
end
return nil
