-- Looking into a BunSane or Asena fleet.

-- KEYS: stream.
function ops.groups()
  local names = {}
  for i, group in ipairs(groups_of(KEYS[1])) do names[i] = group.name end
  return names
end

-- The peers' consumers that were lately seen. KEYS: stream. ARGV: group, claim idle.
function ops.peers()
  local names = {}
  for _, consumer in ipairs(consumers_of(KEYS[1], ARGV[2]) or {}) do
    if is_peer(consumer) and consumer.idle < tonumber(ARGV[3]) then names[#names + 1] = consumer.name end
  end
  return names
end

-- One field of a page of entries, and the page's last id. KEYS: stream. ARGV: id, field.
function ops.values_after()
  local last, values = false, {}
  for i, entry in ipairs(call('XRANGE', KEYS[1], '(' .. ARGV[2], '+', 'COUNT', 256)) do
    last, values[i] = entry[1], record_of(entry[2])[ARGV[3]] or ''
  end
  return { last, values }
end

-- Makes an entry pending in one group again, so long idle that the next sweep takes it.
-- KEYS: stream. ARGV: group, id.
function ops.reopen()
  if not consumers_of(KEYS[1], ARGV[2]) then return 0 end
  return #call('XCLAIM', KEYS[1], ARGV[2], RELEASED, 0, ARGV[3], 'TIME', 1, 'RETRYCOUNT', 0, 'FORCE', 'JUSTID')
end

-- BunSane reads only entries that are new to its group, so the last of our replicas to stop makes
-- the released ones new again. This does one step, and returns whether there is more to do.
-- KEYS: replicas, progress, stream. ARGV: group.
function ops.hand_back()
  local progress, stream, group = KEYS[2], KEYS[3], ARGV[2]
  if has_live_replica(KEYS[1]) or not consumers_of(stream, group) then return 0 end
  write_despite_maxmemory(progress)
  local bytes = 0
  for _ = 1, STEP_ENTRIES do
    local oldest = call('XPENDING', stream, group, '-', '+', 1, RELEASED)[1]
    if not oldest then return 0 end
    local position = position_of(groups_of_service(stream, group))
    local newest = call('XPENDING', stream, group, position, position, 1, RELEASED)[1]
    local entry
    if newest and newest[4] <= 1 and call('HEXISTS', progress, stream .. ' ' .. position) == 0 then
      -- Moving the group back keeps the entry's id and its place in line.
      entry = call('XREVRANGE', stream, '(' .. position, '-', 'COUNT', 1)[1]
      call('XACK', stream, group, position)
      call('XGROUP', 'SETID', stream, group, entry and entry[1] or '0-0')
    else
      -- A later entry is settled, or this one has a record to keep, so a copy goes to the end.
      local id, field = oldest[1], stream .. ' ' .. oldest[1]
      entry = call('XRANGE', stream, id, id)[1]
      if entry then
        local fields = record_of(entry[2])
        local takeovers = (tonumber(fields.postroad_takeovers) or 0) + math.max(oldest[4], 1) - 1
        call('XADD', stream, '*', 'data', fields.data or '', 'postroad_id', fields.postroad_id or id,
          'postroad_record', call('HGET', progress, field) or fields.postroad_record or '',
          'postroad_takeovers', whole(takeovers))
      end
      call('XACK', stream, group, id)
      call('HDEL', progress, field)
    end
    bytes = bytes + (entry and bytes_in(entry) or 0)
    if bytes >= STEP_BYTES then break end
  end
  return 1
end

