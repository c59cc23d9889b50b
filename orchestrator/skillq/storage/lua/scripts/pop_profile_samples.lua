-- Remove one version from the set of those that are due for input profiling.
--
-- Returns {its digest, its samples with one on each line}, or nil if none is due.
local digest = call('SPOP', PREFIX .. 'profiling')
return digest and {digest, table.concat(call('LRANGE', PREFIX .. 'runs:' .. digest, 0, -1), '\n')}
