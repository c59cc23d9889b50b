-- Remove finished jobs from the queue for span export, and enable that queue for the next minute.
--
-- ARGV: the maximum number of jobs.
-- Returns each job as JSON, oldest first.
call('HSET', PREFIX .. 'retention', 'spans_until', format_integer(NOW + 60 * SECOND))
return call('LPOP', PREFIX .. 'spans', ARGV[1]) or {}
