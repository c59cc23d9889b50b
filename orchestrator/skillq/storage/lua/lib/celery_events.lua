-- Publishes Celery task events, which Flower reads.
--
-- Invariant: only the script that makes a transition publishes its event, and no event holds an input or a result.

local celery_events = {}
local event_timestamp = redis_time[1] .. '.' .. string.sub('00000' .. redis_time[2], -6)

local function flush_celery_events()
  call('PUBLISH', PREFIX .. '/' .. DATABASE .. '.skillq.events/task.multi',
    '{"body":' .. cjson.encode('[' .. table.concat(celery_events, ',') .. ']') ..
    ',"content-type":"application/json","content-encoding":"utf-8","headers":{},"properties":{"delivery_tag":"' ..
    event_timestamp .. '","delivery_info":{"exchange":"skillq.events","routing_key":"task.multi"}}}')
end

-- Buffers the event `task-KIND` for `job`. `extra_members` is JSON object members with a leading comma, or nil.
-- Names, ids and error codes need no escaping.
local function emit_celery_event(kind, job, extra_members)
  -- Flower lists the sender of every event but `sent` as a worker, so a job without a worker borrows a real one's name.
  local hostname = 'skillq'
  if kind ~= 'sent' then
    hostname = job.worker or call('ZRANGE', PREFIX .. 'workers:' .. job.domain, -1, -1)[1] or hostname
  end
  extra_members = extra_members or ''
  if job.parent and (kind == 'sent' or kind == 'received') then
    extra_members = extra_members .. ',"parent_id":"' .. job.parent .. '","root_id":"' .. job.root .. '"'
  end
  celery_events[#celery_events + 1] = '{"type":"task-' .. kind .. '","uuid":"' .. job.id .. '","name":"' ..
    job.skill .. '","hostname":"' .. hostname .. '","timestamp":' .. event_timestamp .. extra_members .. '}'
  deferred_writes[flush_celery_events] = true
end
