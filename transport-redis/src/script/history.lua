-- Trimming. Nothing that a group has yet to read or to acknowledge is ever removed.

local function split_id(id)
  local millis, sequence = string.match(id, '(%d+)-(%d+)')
  return tonumber(millis), tonumber(sequence)
end

local function earlier_id(a, b)
  local a_millis, a_sequence = split_id(a)
  local b_millis, b_sequence = split_id(b)
  if a_millis < b_millis or (a_millis == b_millis and a_sequence < b_sequence) then return a end
  return b
end

local END = '9007199254740991-0'

-- The oldest id that anyone needs. A subscriber with no group here has read nothing.
local function oldest_needed(stream, subscribers)
  local oldest, has_group = END, {}
  for _, group in ipairs(groups_of(stream)) do
    has_group[service_of(group)] = true
    local millis, sequence = split_id(group['last-delivered-id'])
    local needed = whole(millis) .. '-' .. whole(sequence + 1)
    if group.pending > 0 then needed = earlier_id(needed, call('XPENDING', stream, group.name)[2]) end
    oldest = earlier_id(oldest, needed)
  end
  for _, service in ipairs(subscribers) do
    if not has_group[service] then return '0-0' end
  end
  return oldest
end

-- KEYS: a request stream. ARGV: its group, if it has only one.
function ops.trim_settled()
  return call('XTRIM', KEYS[1], 'MINID', oldest_needed(KEYS[1], { ARGV[2] }))
end

-- Senders report marks: so many events and bytes, up to this id. The marks that the limits leave
-- room for are kept, and `cut` is the id up to which history is over the limits.
local function move_cut(meta, marks, new_marks, most_events, most_bytes)
  local state = record_of(call('HGETALL', meta))
  local events, bytes = tonumber(state.events or 0), tonumber(state.bytes or 0)
  local cut, events_cut = state.cut or '0-0', 0
  local function read(mark)
    local id, its_events, its_bytes = string.match(mark, '(%S+) (%d+) (%d+)')
    return id, tonumber(its_events), tonumber(its_bytes)
  end
  for mark in string.gmatch(new_marks, '[^,]+') do
    local id, its_events, its_bytes = read(mark)
    events, bytes = events + its_events, bytes + its_bytes
    local _, last_events, last_bytes = read(call('LINDEX', marks, -1) or '- 0 0')
    if last_events > 0 and last_events * 16 < most_events and last_bytes * 16 < most_bytes then
      call('LSET', marks, -1, id .. ' ' .. whole(its_events + last_events) .. ' ' .. whole(its_bytes + last_bytes))
    else
      call('RPUSH', marks, mark)
    end
  end
  while true do
    local id, its_events, its_bytes = read(call('LINDEX', marks, 0) or '- 0 0')
    if its_events == 0 or (events - its_events < most_events and bytes - its_bytes < most_bytes) then break end
    call('LPOP', marks)
    events, bytes, events_cut = events - its_events, bytes - its_bytes, events_cut + its_events
    if earlier_id(cut, id) == cut then cut = id end
  end
  if new_marks ~= '' or events_cut > 0 then
    call('HSET', meta, 'events', whole(events), 'bytes', whole(bytes), 'cut', cut)
  end
  return cut, events_cut, state.trimmed
end

-- KEYS: meta, marks, streams... ARGV: marks, most events, most bytes, longest age, subscribers...
-- Returns how many events went over the limits.
function ops.trim()
  local meta, most_events, age = KEYS[1], tonumber(ARGV[3]), tonumber(ARGV[5])
  local subscribers = { unpack(ARGV, 6) }
  local is_memory_full = type(pcall_redis('HSETNX', meta, 'version', 1)) == 'table'
  write_despite_maxmemory(meta)
  local cut, events_cut, trimmed = move_cut(meta, KEYS[2], ARGV[2], most_events, tonumber(ARGV[4]))
  if #subscribers > 0 then
    -- In whole steps, so that an idle family is looked at only now and then.
    local step = math.max(math.floor(age / 1440), 1)
    local too_old = whole(math.max(math.floor((now_millis() - age) / step) * step, 0)) .. '-0'
    if earlier_id(cut, too_old) == cut then cut = too_old end
    if is_memory_full or most_events == 0 then cut = END end
  end

  if cut ~= trimmed then
    local is_complete = cut ~= END
    for i = 3, #KEYS do
      local limit = earlier_id(cut, oldest_needed(KEYS[i], subscribers))
      call('XTRIM', KEYS[i], 'MINID', limit)
      is_complete = is_complete and (limit == cut or call('XLEN', KEYS[i]) == 0)
    end
    if is_complete then call('HSET', meta, 'trimmed', cut) end
  end
  -- Foreign senders report no marks, but each of their entries is an event.
  local excess = call('XLEN', KEYS[3]) - math.floor(most_events * 1.25)
  if excess > 0 then
    local limit = oldest_needed(KEYS[3], subscribers)
    events_cut = events_cut + call('XTRIM', KEYS[3], 'MINID', '~', limit, 'LIMIT', excess)
  end
  return events_cut
end

