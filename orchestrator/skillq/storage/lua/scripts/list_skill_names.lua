-- List the names of the published skills.
--
-- Returns {name, ...}, in no particular order.

return call('HKEYS', PREFIX .. 'names')
