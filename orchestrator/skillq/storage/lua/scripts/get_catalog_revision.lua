-- Read the catalog's revision, which changes whenever the catalog does.
--
-- Returns the revision, or '' if nothing has been published.

return call('GET', PREFIX .. 'revision') or ''
