-- Read a skill's release events and the counters of its versions.
--
-- ARGV: skill name.
-- Returns {the events as JSON, latest first; {version, its counters} for each version in an event or in the catalog}.
local name = ARGV[1]
local event_jsons = call('LRANGE', PREFIX .. 'history:' .. name, 0, -1)
local version_rows, is_listed = {}, {}

local function add_version(version)
  if is_listed[version] then return end
  is_listed[version] = true
  version_rows[#version_rows + 1] = {version, call('HGETALL', PREFIX .. 'stats:' .. name .. '@' .. version)}
end

for _, event_json in ipairs(event_jsons) do add_version(cjson.decode(event_json).version) end
for _, version in ipairs(call('HKEYS', PREFIX .. 'versions:' .. name)) do add_version(version) end
return {event_jsons, version_rows}
