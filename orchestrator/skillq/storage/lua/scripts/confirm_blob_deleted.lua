-- Remove a blob from `blobs` after it has been deleted from the file store.
--
-- ARGV: the blob's URL
return call('ZREM', PREFIX .. 'blobs', ARGV[1])
