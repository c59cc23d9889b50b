-- Find the job that was submitted with a content key, and restart the key's time to live.
-- uses: loaders
--
-- ARGV: the stored form of the content key.
-- Returns the job id, or nil.

return call('GETEX', PREFIX .. 'seen:' .. ARGV[1], 'EX', CONTENT_KEY_TTL_S)
