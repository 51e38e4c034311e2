-- Counting a service's backlog. Small ones are counted exactly, and large ones from a sample.

local function events_in(entry)
  local batch = record_of(entry[2]).postroad
  return batch and string.byte(batch, 2) or 1
end

local function bytes_in(entry)
  local bytes = 0
  for _, field in ipairs(entry[2]) do bytes = bytes + #field end
  return bytes
end

local function count_unread(stream, group)
  local cursor = group and group['last-delivered-id'] or '0-0'
  local entries, events, bytes, oldest = 0, 0, 0, nil
  while entries < 256 and bytes < 262144 do
    local entry = call('XRANGE', stream, '(' .. cursor, '+', 'COUNT', 1)[1]
    if not entry then return events, oldest end
    entries, events, bytes = entries + 1, events + events_in(entry), bytes + bytes_in(entry)
    cursor, oldest = entry[1], oldest or entry[1]
  end
  local unread = group and group.lag or call('XLEN', stream)
  if group and not group.lag then
    -- Redis does not always know the lag, so take the unread share of the stream's time.
    local first = split_id(call('XRANGE', stream, '-', '+', 'COUNT', 1)[1][1])
    local last = split_id(call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1][1])
    unread = unread * (last - split_id(oldest) + 1) / (last - first + 1)
  end
  return math.floor(math.max(unread, entries) * events / entries), oldest
end

local function count_pending(stream, group)
  local events, sampled, oldest = 0, 0, nil
  for _, pending in ipairs(group and call('XPENDING', stream, group.name, '-', '+', 16) or {}) do
    local entry = call('XRANGE', stream, pending[1], pending[1])[1]
    events, sampled, oldest = events + (entry and events_in(entry) or 0), sampled + 1, oldest or pending[1]
  end
  return sampled > 0 and math.floor(group.pending * events / sampled) or 0, oldest
end

-- KEYS: streams... ARGV: service. Returns the unread, those in hand, and the age of the oldest.
function ops.backlog()
  local unread, in_hand, oldest = 0, 0, END
  for _, stream in ipairs(KEYS) do
    local group = group_of(stream, ARGV[2])
    local its_unread, oldest_unread = count_unread(stream, group)
    local its_in_hand, oldest_pending = count_pending(stream, group)
    unread, in_hand = unread + its_unread, in_hand + its_in_hand
    oldest = earlier_id(oldest, oldest_pending or oldest_unread or END)
  end
  return { unread, in_hand, oldest ~= END and math.max(now_millis() - split_id(oldest), 0) }
end

