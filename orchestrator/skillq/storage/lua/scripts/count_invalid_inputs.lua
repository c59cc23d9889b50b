-- Adds rejected inputs to the statistics of a version, unless the cluster policy turns recording off.
-- uses: job_statistics
--
-- ARGV: the digest, the number of rejected inputs, then for each invalid field: its path, its count.
-- Returns nil.

local skill = load_skill(ARGV[1])
if not skill.name or not is_recorded(skill.name) then return nil end
local statistics_key = 'stats:' .. skill.name .. '@' .. skill.version
increment_counter(statistics_key, 'refused:0', tonumber(ARGV[2])) -- An outcome in the runtime bucket 0.
for index = 3, #ARGV, 2 do increment_counter(statistics_key, 'field:' .. ARGV[index], tonumber(ARGV[index + 1])) end
return nil
