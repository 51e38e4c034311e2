-- Counting a service's backlog. An entry holds 1 to 64 events, so each is looked at, in steps.

-- A batch begins with its version and its count. Any other entry is one event.
local function events_in(entry)
  local batch = table_of(entry[2]).postroad
  return batch and string.byte(batch, 1) == 1 and string.byte(batch, 2) or 1
end

-- Returns where the service stands in each stream in which it has a backlog.
function ops.positions(keys, args)
  local positions = {}
  for _, stream in ipairs(keys.streams) do
    if call('XLEN', stream) > 0 then
      local groups = groups_of_service(stream, args.service)
      local found = { stream = stream, last_read = position_of(groups) }
      for _, group in ipairs(groups) do
        if group.pending > 0 then
          found.oldest_pending = earlier_id(found.oldest_pending or END, oldest_pending_id(stream, group.name))
        end
      end
      local unread = call('XRANGE', stream, '(' .. found.last_read, '+', 'COUNT', 1)[1]
      if unread then
        found.oldest_unread = unread[1]
        found.newest_unread = call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1][1]
      end
      if found.oldest_pending or unread then positions[#positions + 1] = named(found) end
    end
  end
  return named { now = now_millis(), positions = positions }
end

-- Counts one step of the events in the entries after `after`, up to `last`.
function ops.count_entries(keys, args)
  local events = 0
  local reached = walk(keys.stream, args.after, args.last, function(page)
    for _, entry in ipairs(page) do events = events + events_in(entry) end
  end)
  return named { reached = reached, events = events }
end

-- Counts as `count_entries` does, but only the service's pending entries. It also returns the masks
-- of their settled events, as text, since a Lua number cannot hold 64 bits.
function ops.count_pending(keys, args)
  local stream, ids = keys.stream, {}
  for _, group in ipairs(groups_of_service(stream, args.service)) do
    for _, pending in ipairs(pending_entries(stream, group.name, '(' .. args.after, args.last, STEP_ENTRIES)) do
      ids[#ids + 1] = pending.id
    end
  end
  table.sort(ids, is_before)
  local reached, events, bytes, masks = false, 0, 0, {}
  for i = 1, math.min(#ids, STEP_ENTRIES) do
    reached = ids[i]
    local entry = call('XRANGE', stream, reached, reached)[1]
    if entry then
      events, bytes = events + events_in(entry), bytes + bytes_in(entry)
      local record = call('HGET', keys.progress, progress_field(stream, reached))
      masks[#masks + 1] = string.match(record or '', '^{"done":(%d+)')
    end
    if bytes >= STEP_BYTES then break end
  end
  return named { reached = reached, events = events, settled_masks = masks }
end

