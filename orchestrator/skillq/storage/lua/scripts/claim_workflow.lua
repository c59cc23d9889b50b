-- Claim one workflow that is due for an update.
-- uses: quotas_and_audit celery_events loaders job_statistics subqueues job_state job_hierarchy
--
-- ARGV: the lease in seconds, during which other workers do not claim that workflow.
-- Returns {job record JSON, state JSON, time in microseconds, result key, result JSON, ...}, or nil if none is due.

return claim_due_workflow(tonumber(ARGV[1]))
