-- Count the jobs of one status that a restricted token may see.
-- uses: loaders visibility
--
-- ARGV: token id, status, '@PROJECT' or '' for every project, the number of most recent jobs to examine.
-- Returns {the number of visible jobs, the number of those with a pending approval request of their own}.

local token_id, status, project_suffix, max_count = unpack(ARGV)
local viewer = load_viewer(token_id)
local job_count = 0
local approval_count = 0
for _, job_id in ipairs(call('ZRANGE', PREFIX .. 'jobs:' .. status .. project_suffix, -max_count, -1)) do
  if is_visible(viewer, job_id) then
    job_count = job_count + 1
    if status == 'waiting' then approval_count = approval_count + call('HEXISTS', PREFIX .. 'job:' .. job_id, 'asking') end
  end
end
return {job_count, approval_count}
