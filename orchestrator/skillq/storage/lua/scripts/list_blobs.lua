-- Return the URL of every blob.
return call('ZRANGE', PREFIX .. 'blobs', 0, -1)
