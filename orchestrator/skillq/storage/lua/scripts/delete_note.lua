-- Delete a note, if it exists.
--
-- ARGV: the note's stored key.

call('DEL', PREFIX .. 'note:' .. ARGV[1])
