-- Record the cluster's file store, so that clients and workers find it.
--
-- ARGV: the store's URL, the size in bytes above which a file goes to the store
return call('HSET', PREFIX .. 'filestore', 'url', ARGV[1], 'above_bytes', ARGV[2])
