-- List a blob that is about to be written. It is deleted after RESERVATION_S unless a key references it by then.
--
-- ARGV: the blob's URL
-- Invariant: every blob is in `blobs` from before it is written until after it is deleted.
local RESERVATION_S = 86400
return call('ZADD', PREFIX .. 'blobs', format_integer(NOW + RESERVATION_S * SECOND), ARGV[1])
