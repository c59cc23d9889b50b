-- Returns {the current time, the latest report of each worker as JSON}. A report is expired after its `until_us`.
return {format_integer(NOW), call('HVALS', PREFIX .. WORKER_REPORTS_KEY)}
