-- Stores files in hashes, and tracks which keys reference a blob.
--
-- A large file is a blob in the file store, and its hash field holds only its URL.
-- Invariant: blob:URL lists every key that references the blob. The blob is deleted only after all of them are gone.

local BLOB_CHECK_INTERVAL_S = 300

-- Records that `key` (without PREFIX) references the blob `url`.
local function add_blob_reference(url, key)
  call('SADD', PREFIX .. 'blob:' .. url, key)
  call('ZADD', PREFIX .. 'blobs', format_integer(NOW + BLOB_CHECK_INTERVAL_S * SECOND), url)
end

-- Writes a file to `field` of the hash `key` (without PREFIX). `content` is packed by files/file_content.py.
local function store_file(key, field, content)
  call('HSET', PREFIX .. key, field, content)
  local url = string.match(content, '^' .. FILE_MARKER .. 'blob:%d+ %x+ (.*)')
  if not url then return end
  add_blob_reference(url, key)
  call('HSET', PREFIX .. key, 'blob ' .. url, '1')
end

-- Returns the URLs of the blobs that the hash `key` (without PREFIX) references.
local function list_blob_urls(key)
  local urls = {}
  for _, field in ipairs(call('HKEYS', PREFIX .. key)) do urls[#urls + 1] = string.match(field, '^blob (.*)') end
  return urls
end
