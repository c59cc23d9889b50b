-- Read the two values that change whenever a project's search index must be rebuilt.
--
-- ARGV: project.
-- Returns {the catalog's revision, the time of the project's latest feedback}, each '' if there is none.
return {call('GET', PREFIX .. 'revision') or '', call('HGET', PREFIX .. 'project:' .. ARGV[1], 'learned') or ''}
