-- Trimming. Nothing that a group has yet to read or to acknowledge is removed, except from a
-- hand-over that no replica reads.

-- The oldest id that anyone needs, and the oldest that anyone has yet to read.
-- A subscriber with no group here has read nothing.
local function oldest_needed(stream, subscribers)
  local pending, unread, has_group = END, END, {}
  for _, group in ipairs(groups_of(stream)) do
    has_group[service_of(group.name)] = true
    local millis, sequence = split_id(group['last-delivered-id'])
    unread = earlier_id(unread, whole(millis) .. '-' .. whole(sequence + 1))
    if group.pending > 0 then pending = earlier_id(pending, oldest_pending_id(stream, group.name)) end
  end
  for _, service in ipairs(subscribers) do
    if not has_group[service] then return '0-0', '0-0' end
  end
  return earlier_id(pending, unread), unread
end

-- An id above that of every entry so far.
local function present_id()
  return whole(now_millis() + 1) .. '-0'
end

-- Entries before the horizon may have been trimmed. One after it that is missing was lost.
local function raise_horizon(meta, id)
  if is_before(call('HGET', meta, 'horizon') or '0-0', id) then call('HSET', meta, 'horizon', id) end
end

-- Trims each stream up to `cut`, or as far as its groups allow. Returns the streams that a pending
-- entry holds up, whether anything went or is due to go, and whether nothing is left before `cut`.
local function trim_streams(streams, cut, subscribers)
  local held_up, has_trimmed, is_complete = {}, false, true
  for _, stream in ipairs(streams) do
    if call('XLEN', stream) > 0 then
      local needed, unread = oldest_needed(stream, subscribers)
      if call('XTRIM', stream, 'MINID', earlier_id(cut, needed)) > 0 then has_trimmed = true end
      if is_before(needed, cut) and call('XLEN', stream) > 0 then is_complete = false end
      if is_before(needed, earlier_id(cut, unread)) then held_up[#held_up + 1] = stream end
    end
  end
  return held_up, has_trimmed or #held_up > 0, is_complete
end

-- A mark says how many events and bytes were written since the mark before, up to an id. Senders
-- report them, since Redis itself knows only how many entries a stream has.
local function read_mark(mark)
  local id, events, bytes = string.match(mark, '(%S+) (%d+) (%d+)')
  return { id = id, events = tonumber(events), bytes = tonumber(bytes) }
end

local function mark_at(marks, index)
  local mark = call('LINDEX', marks, index)
  return mark and read_mark(mark)
end

-- Small marks are merged, up to a sixteenth of the limits.
local function add_marks(meta, marks, new_marks, most_events, most_bytes)
  for _, text in ipairs(new_marks) do
    local mark, last = read_mark(text), mark_at(marks, -1)
    call('HINCRBY', meta, 'written', whole(mark.events))
    call('HINCRBY', meta, 'events', whole(mark.events))
    call('HINCRBY', meta, 'bytes', whole(mark.bytes))
    if last and last.events * 16 < most_events and last.bytes * 16 < most_bytes then
      call('LSET', marks, -1, mark.id .. ' ' .. whole(mark.events + last.events) .. ' ' .. whole(mark.bytes + last.bytes))
    else
      call('RPUSH', marks, text)
    end
  end
end

-- Drops the oldest marks for as long as `is_over` says so, given one and the events and bytes after
-- it. Returns the id up to which marks have been dropped, and how many events these had.
local function drop_marks(meta, marks, is_over)
  local events, bytes, cut = unpack(call('HMGET', meta, 'events', 'bytes', 'cut'))
  events, bytes, cut = tonumber(events or 0), tonumber(bytes or 0), cut or '0-0'
  local dropped, mark = 0, mark_at(marks, 0)
  while mark and is_over(mark, events - mark.events, bytes - mark.bytes) do
    call('LPOP', marks)
    events, bytes, dropped = events - mark.events, bytes - mark.bytes, dropped + mark.events
    cut, mark = later_id(cut, mark.id), mark_at(marks, 0)
  end
  if dropped > 0 then call('HSET', meta, 'events', whole(events), 'bytes', whole(bytes), 'cut', cut) end
  return cut, dropped
end

local function drop_marks_over(meta, marks, most_events, most_bytes)
  return drop_marks(meta, marks, function(_, events, bytes) return events >= most_events or bytes >= most_bytes end)
end

-- Trims a topic's settled history to `most_events`, `most_bytes` and `age`. The first stream is the one
-- for events with no key. Returns false if the topic is gone.
function ops.trim(keys, args)
  local meta, marks, streams = keys.meta, keys.marks, keys.streams
  local most_events, most_bytes, age, subscribers = args.most_events, args.most_bytes, args.age, args.subscribers
  if call('EXISTS', streams[1]) == 0 then return false end
  local is_memory_full = type(pcall_redis('HSETNX', meta, 'version', 1)) == 'table'
  write_despite_maxmemory(meta)
  add_marks(meta, marks, args.new_marks, most_events, most_bytes)
  local cut, events_cut = drop_marks_over(meta, marks, most_events, most_bytes)
  if #subscribers > 0 then
    -- The cut for age moves in steps, so that the streams of an idle topic are seldom looked at.
    local step = math.max(math.floor(age / 1440), 1)
    cut = later_id(cut, whole(math.max(math.floor((now_millis() - age) / step) * step, 0)) .. '-0')
    if is_memory_full or most_events == 0 then cut = later_id(cut, present_id()) end
  end

  local held_up = {}
  if cut ~= call('HGET', meta, 'trimmed') then
    local has_trimmed, is_complete
    held_up, has_trimmed, is_complete = trim_streams(streams, cut, subscribers)
    if has_trimmed then raise_horizon(meta, cut) end
    if is_complete then call('HSET', meta, 'trimmed', cut) end
  end
  -- Other programs report no marks, but each of their entries is an event.
  local excess = call('XLEN', streams[1]) - math.floor(most_events * 1.25)
  if excess > 0 then
    local trimmed = call('XTRIM', streams[1], 'MINID', '~', (oldest_needed(streams[1], subscribers)), 'LIMIT', excess)
    local first = call('XRANGE', streams[1], '-', '+', 'COUNT', 1)[1]
    if trimmed > 0 then raise_horizon(meta, first and first[1] or present_id()) end
    events_cut = events_cut + trimmed
  end
  return named { events_cut = events_cut, cut = cut, held_up = held_up }
end

-- A hand-over keeps nothing that is settled. The limits apply to the rest while no replica reads it.
function ops.trim_hand_over(keys, args)
  local meta, marks, streams = keys.meta, keys.marks, keys.streams
  local most_events, most_bytes = args.most_events, args.most_bytes
  if call('EXISTS', streams[1]) == 0 then return false end
  write_despite_maxmemory(meta)
  local present = present_id()
  local held_up, has_trimmed = trim_streams(streams, present, { args.service })
  if has_trimmed then raise_horizon(meta, present) end

  local oldest = END
  for _, stream in ipairs(streams) do
    local first = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
    if first then oldest = earlier_id(oldest, first[1]) end
  end
  local function is_settled(mark) return not is_before(oldest, mark.id) end
  drop_marks(meta, marks, is_settled)
  for _, text in ipairs(args.new_marks) do
    if not is_settled(read_mark(text)) then add_marks(meta, marks, { text }, most_events, most_bytes) end
  end
  if has_live_replica(keys.replicas) then return named { events_cut = 0, cut = present, held_up = held_up } end

  local cut, events_cut = drop_marks_over(meta, marks, most_events, most_bytes)
  if events_cut > 0 then
    for _, stream in ipairs(streams) do call('XTRIM', stream, 'MINID', cut) end
    raise_horizon(meta, cut)
  end
  return named { events_cut = events_cut, cut = present, held_up = held_up }
end

-- A request stream keeps nothing that is settled.
function ops.trim_requests(keys, args)
  local present = present_id()
  local held_up = trim_streams({ keys.stream }, present, args.subscribers)
  return named { events_cut = 0, cut = present, held_up = held_up }
end

-- XTRIM stops at the oldest pending entry. This deletes one step of the settled entries behind it,
-- from after the id `after` to before the id `cut`.
function ops.delete_settled(keys, args)
  local stream, busy_groups, longest_idle = keys.stream, {}, 0
  for _, group in ipairs(groups_of(stream)) do
    if group.pending > 0 then
      busy_groups[#busy_groups + 1] = group
      longest_idle = math.max(longest_idle, pending_entries(stream, group.name, '-', '+', 1)[1].idle)
    end
  end
  local _, unread = oldest_needed(stream, args.subscribers)
  -- While entries are settled promptly, XTRIM gets there soon and at less cost.
  if longest_idle < 1000 or unread == '0-0' then return named { kept = 0 } end
  local kept = 0
  local reached = walk(stream, args.after, '(' .. earlier_id(args.cut, unread), function(page)
    local is_pending, settled = {}, {}
    for _, group in ipairs(busy_groups) do
      for _, pending in ipairs(pending_entries(stream, group.name, page[1][1], page[#page][1], group.pending)) do
        is_pending[pending.id] = true
      end
    end
    for _, entry in ipairs(page) do
      if is_pending[entry[1]] then kept = kept + 1 else settled[#settled + 1] = entry[1] end
    end
    if #settled > 0 then call('XDEL', stream, unpack(settled)) end
  end)
  return named { reached = reached, kept = kept }
end

-- The time from which the topic's history is whole, or false if nothing was ever trimmed.
function ops.history_start(keys)
  local horizon, cut = unpack(call('HMGET', keys.meta, 'horizon', 'cut'))
  local start = horizon or cut or '0-0'
  return start ~= '0-0' and (split_id(start))
end

