-- Claims the next job, or a batch of very short ones, under a new lease.
-- uses: job_claim
--
-- ARGV: `ClaimRequest` of jobs/leases.py as JSON.
-- Returns {the seconds to wait before the next claim, then the fields of `Attempt` for each claimed job}.
-- Invariant: a job runs under one lease token at a time, and repeating a request returns the same jobs.

return claim_jobs(cjson.decode(ARGV[1]))
