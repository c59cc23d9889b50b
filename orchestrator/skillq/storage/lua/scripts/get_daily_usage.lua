-- Read the daily usage counters of a project or of one token.
--
-- ARGV: PROJECT or PROJECT/TOKEN_ID, the number of days to read, ending today (UTC).
-- Returns {days since 1970-01-01, alternating counter names and values} for each day with usage, latest first.

local SECONDS_PER_DAY = 86400

local account, day_count = unpack(ARGV)
local today = math.floor(NOW / SECOND / SECONDS_PER_DAY)
local rows = {}
for day = today, today - day_count + 1, -1 do
  local counters = call('HGETALL', PREFIX .. 'usage:' .. account .. ':' .. day)
  if counters[1] then rows[#rows + 1] = {day, counters} end
end
return rows
