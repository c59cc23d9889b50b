-- Classify jobs by whether a token may see them.
-- uses: loaders visibility
--
-- ARGV: the token's project or '' for every project, the token's id if it is restricted or else '', then job ids.
-- Returns VISIBLE, HIDDEN or MISSING for each job id.

local VISIBLE, HIDDEN, MISSING = 1, 0, -1

local project_scope = ARGV[1]
local viewer = load_viewer(ARGV[2])

local function classify_job(job_id)
  local status, project = unpack(call('HMGET', PREFIX .. 'job:' .. job_id, 'status', 'project'))
  if not status then return MISSING end
  if project_scope ~= '' and project ~= project_scope then return HIDDEN end
  return is_visible(viewer, job_id) and VISIBLE or HIDDEN
end

local visibilities = {}
for index = 3, #ARGV do visibilities[index - 2] = classify_job(ARGV[index]) end
return visibilities
