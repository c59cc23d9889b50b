-- Counts schedules, and jobs by status. It only reads.
--
-- ARGV: '@PROJECT', or '' for all projects, then statuses.
-- Returns {the number of schedules of all projects, then the number of jobs with each status}.

local project_suffix = ARGV[1]
local reply = {call('HLEN', PREFIX .. 'schedules')}
for index = 2, #ARGV do reply[index] = call('ZCARD', PREFIX .. 'jobs:' .. ARGV[index] .. project_suffix) end
return reply
