-- Read the state of every domain and worker. It also takes a metric sample, if one is due.
-- uses: queue_metrics
--
-- ARGV: the number of metric samples to return.
-- Returns {the current time, {domain, queue depth, time at which its oldest job was queued, its counters} for each
-- domain, the workers' reports as JSON, the metric samples as JSON, Redis's used memory, its maxmemory}.
sample_queue_metrics()
local backlogs, domain_rows = measure_backlog(), {}
for i, domain in ipairs(call('SMEMBERS', PREFIX .. 'domains')) do
  local depth, oldest_time = unpack(backlogs[domain] or {0, NOW})
  domain_rows[i] = {domain, depth, format_integer(oldest_time), call('HGETALL', PREFIX .. 'meter:' .. domain)}
end
local memory = call('INFO', 'memory')
return {
  format_integer(NOW),
  domain_rows,
  call('HVALS', PREFIX .. WORKER_REPORTS_KEY),
  call('LRANGE', PREFIX .. METRIC_SAMPLES_KEY, -ARGV[1], -1),
  string.match(memory, 'used_memory:(%d+)'),
  string.match(memory, '\nmaxmemory:(%d+)'),
}
