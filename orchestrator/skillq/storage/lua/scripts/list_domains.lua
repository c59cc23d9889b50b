-- List the domains that skills have been published in.
--
-- Returns {domain, ...}, in no particular order.

return call('SMEMBERS', PREFIX .. 'domains')
