-- Record which local project owns the blobs, so that a copied or moved project can be detected.
--
-- ARGV: the project's directory
return call('HSET', PREFIX .. 'filestore', 'project', ARGV[1])
