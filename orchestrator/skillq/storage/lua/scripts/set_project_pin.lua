-- Set the version of a skill that a project's calls get by default.
--
-- ARGV: skill name, project, pin ('' removes it).
-- Returns 1, or 0 if the skill is not published.
local name, project, pin = ARGV[1], ARGV[2], ARGV[3]
if call('HEXISTS', PREFIX .. 'names', name) == 0 then return 0 end

if pin == '' then
  call('HDEL', PREFIX .. 'pins:' .. name, project)
else
  call('HSET', PREFIX .. 'pins:' .. name, project, pin)
end
call('HSET', PREFIX .. 'project:' .. project, 'pin:' .. name, pin)
bump_catalog_revision()
return 1
