-- Counting a service's backlog. An entry holds 1 to 64 events, so each is looked at, in steps.

local function events_in(entry)
  local batch = record_of(entry[2]).postroad
  return batch and string.byte(batch, 1) == 1 and string.byte(batch, 2) or 1
end

-- KEYS: streams... ARGV: service. Returns Redis's time, and for each stream with a backlog: its key,
-- the service's position, its oldest pending id, and its oldest and newest unread ids.
function ops.positions()
  local positions = {}
  for _, stream in ipairs(KEYS) do
    if call('XLEN', stream) > 0 then
      local groups = groups_of_service(stream, ARGV[2])
      local position, pending = position_of(groups), false
      for _, group in ipairs(groups) do
        if group.pending > 0 then pending = earlier_id(pending or END, call('XPENDING', stream, group.name)[2]) end
      end
      local oldest = call('XRANGE', stream, '(' .. position, '+', 'COUNT', 1)[1]
      local unread = oldest and { oldest[1], call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1][1] } or false
      if pending or unread then positions[#positions + 1] = { stream, position, pending, unread } end
    end
  end
  return { now_millis(), positions }
end

-- KEYS: stream. ARGV: the id to go on after, the last id.
-- Returns the last id that it counted, or false if there was none, and the events.
function ops.count_entries()
  local events = 0
  local last = walk(KEYS[1], ARGV[2], ARGV[3], function(page)
    for _, entry in ipairs(page) do events = events + events_in(entry) end
  end)
  return { last, events }
end

-- KEYS: progress, stream. ARGV: the id to go on after, the last id, service.
-- Returns the same as `count_entries`, and the masks of the events among them that are settled.
function ops.count_pending()
  local stream, ids = KEYS[2], {}
  for _, group in ipairs(groups_of_service(stream, ARGV[4])) do
    for _, pending in ipairs(call('XPENDING', stream, group.name, '(' .. ARGV[2], ARGV[3], STEP_ENTRIES)) do
      ids[#ids + 1] = pending[1]
    end
  end
  table.sort(ids, is_before)
  local last, events, bytes, masks = false, 0, 0, {}
  for i = 1, math.min(#ids, STEP_ENTRIES) do
    last = ids[i]
    local entry = call('XRANGE', stream, last, last)[1]
    if entry then
      events, bytes = events + events_in(entry), bytes + bytes_in(entry)
      masks[#masks + 1] = string.match(call('HGET', KEYS[1], stream .. ' ' .. last) or '', '^{"done":(%d+)')
    end
    if bytes >= STEP_BYTES then break end
  end
  return { last, events, masks }
end

