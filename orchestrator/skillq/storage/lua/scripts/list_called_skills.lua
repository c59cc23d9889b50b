-- Find the skills that a project has called recently.
--
-- ARGV: project, then skill names.
-- Returns those of the names for which the project has a call log.
local project, called_names = ARGV[1], {}
for i = 2, #ARGV do
  if call('EXISTS', PREFIX .. 'log:' .. project .. ':' .. ARGV[i]) == 1 then called_names[#called_names + 1] = ARGV[i] end
end
return called_names
