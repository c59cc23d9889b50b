-- Ends a workflow whose step results keep Redis so full that no job is claimed.
-- uses: job_hierarchy
--
-- `skillq jobs purge` cannot delete the results of an open run, so without this the cluster would never recover.
-- Queued inputs take at most SUBMIT_MEMORY_FRACTION of maxmemory. While open runs hold less than
-- MAX_OPEN_RUN_MEMORY_FRACTION, a purge of finished jobs therefore brings Redis below CLAIM_MEMORY_FRACTION, and no
-- run is ended.
-- Invariant: a run whose step results were deleted is never resumed, because that would repeat its finished steps.

local MAX_OPEN_RUN_MEMORY_FRACTION = 0.5
local MAX_MEASURED_JOBS = 5000 -- For each status, starting with those that have had it longest.
local MEMORY_USAGE_SAMPLES = 200

-- Estimates the bytes that the step results and files of the job `id` take. 0 unless it is a root workflow.
local function measure_run(id)
  local result_bytes = call('MEMORY', 'USAGE', PREFIX .. RUN_RESULTS_PREFIX .. id, 'SAMPLES', MEMORY_USAGE_SAMPLES)
  if not result_bytes then return 0 end
  local file_bytes = call('MEMORY', 'USAGE', PREFIX .. RUN_FILES_PREFIX .. id, 'SAMPLES', MEMORY_USAGE_SAMPLES) or 0
  return 2 * result_bytes + file_bytes -- Each step's own data has a copy of its result.
end

-- If Redis is too full to claim jobs because of open runs, fails the largest run and deletes its steps.
local function recover_memory_from_runs()
  if get_free_bytes(CLAIM_MEMORY_FRACTION) >= 0 then return end
  local total_bytes, largest_bytes, largest_id = 0, 0, nil
  for _, status in ipairs({'running', 'waiting', 'queued', 'scheduled'}) do
    for _, id in ipairs(call('ZRANGE', PREFIX .. 'jobs:' .. status, 0, MAX_MEASURED_JOBS - 1)) do
      local run_bytes = measure_run(id)
      total_bytes = total_bytes + run_bytes
      if run_bytes > largest_bytes then largest_bytes, largest_id = run_bytes, id end
    end
  end
  local max_total_bytes = get_free_bytes(MAX_OPEN_RUN_MEMORY_FRACTION) - get_free_bytes(0)
  local workflow = total_bytes >= max_total_bytes and load_job(largest_id)
  if not workflow or FINAL_STATUSES[workflow.status] then return end

  fail_job(workflow, 'TOO_LARGE', string.format('The step results of %s filled Redis: they took about %d MB, and ' ..
    'have been deleted. Return large data as files with a file store configured, or raise maxmemory.',
    workflow.skill, math.ceil(largest_bytes / 1048576)))
  call('HSET', PREFIX .. JOB_PREFIX .. workflow.id, 'results_dropped', '1')
  call('UNLINK', PREFIX .. RUN_RESULTS_PREFIX .. workflow.id, PREFIX .. RUN_FILES_PREFIX .. workflow.id)
  if not workflow.parent then expire_job_tree(workflow.id, DELETE_DESCENDANTS) end
end
