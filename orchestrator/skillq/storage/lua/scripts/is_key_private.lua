-- Decide whether a restricted token must use its private form of an idempotency key or a content key.
-- uses: loaders visibility
--
-- ARGV: token id, the project's shared Redis key, the private Redis key (both without PREFIX).
-- Returns 1 if the private key is in use, or the shared key belongs to a job that the token may not see; otherwise 0.

local token_id, shared_key, private_key = unpack(ARGV)
if call('EXISTS', PREFIX .. private_key) == 1 then return 1 end
local job_id = split_words(call('GET', PREFIX .. shared_key))[1]
if not job_id or not load_job(job_id) then return 0 end
return is_visible(load_viewer(token_id), job_id) and 0 or 1
